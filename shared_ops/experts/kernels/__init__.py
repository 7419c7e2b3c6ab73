"""The experts' kernels. Importing a module here imports Triton."""
