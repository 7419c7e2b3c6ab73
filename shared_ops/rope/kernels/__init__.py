"""The rope kernel. Importing a module here imports Triton."""
