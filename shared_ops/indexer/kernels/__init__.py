"""The indexer's Triton kernels."""
