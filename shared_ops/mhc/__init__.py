"""Manifold-constrained hyper-connections (mHC): a residual of several streams."""
