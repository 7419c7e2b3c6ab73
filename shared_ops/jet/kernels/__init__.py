"""The Jet operators' device code. Importing a module here imports Triton."""
