"""Sparse MLA's Triton and Gluon kernels. Importing one imports Triton."""
