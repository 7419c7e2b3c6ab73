"""Benchmarks of twinhull beside its rivals. `python -m benchmarks --help` runs them."""
