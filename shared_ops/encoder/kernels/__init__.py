"""Encoder attention's device code. Importing a module here imports Triton."""
