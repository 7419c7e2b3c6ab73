"""The pooling kernels. Importing a module here imports Triton."""
