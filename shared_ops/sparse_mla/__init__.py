"""Attention over selected latent rows, and the writes and lookups of the cache that holds them."""
