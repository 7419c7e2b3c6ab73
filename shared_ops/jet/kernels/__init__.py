"""Triton kernels of the Jet operators."""
