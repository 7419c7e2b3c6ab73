"""The mHC kernels. Importing a module here imports Triton."""
