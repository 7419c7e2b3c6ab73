"""The indexer of sparse MLA: it scores a request's cached keys and picks the rows to attend to."""

from shared_ops.indexer.cache import (
    quantize_e4m3,
    quantize_index_queries,
    write_index_cache,
)
from shared_ops.indexer.layout import index_cache_views
from shared_ops.indexer.selection import indexer_scores, indexer_topk, topk_positions

__all__ = [
    "index_cache_views",
    "indexer_scores",
    "indexer_topk",
    "quantize_e4m3",
    "quantize_index_queries",
    "topk_positions",
    "write_index_cache",
]
