"""Encoder attention's GPU kernels. Importing one imports Triton."""
