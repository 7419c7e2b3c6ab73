"""Attention over selected latent rows, and the caches that hold them."""

from shared_ops.sparse_mla.attention import sparse_mla_attention, triton_bf16_mla_sparse_interface
from shared_ops.sparse_mla.cache import positions_to_slots, write_mla_cache

__all__ = [
    "positions_to_slots",
    "sparse_mla_attention",
    "triton_bf16_mla_sparse_interface",
    "write_mla_cache",
]
