"""The indexer operators' backends."""

from shared_ops.runtime.dispatch import Operator, reference_backend


def _operator(name: str, function: str) -> Operator:
    return Operator(name, reference_backend(f"shared_ops.indexer.reference:{function}"))


QUANTIZE_E4M3 = _operator("quantize_e4m3", "quantize")
WRITE_INDEX_CACHE = _operator("write_index_cache", "write_index_cache")
INDEXER_SCORES = _operator("indexer_scores", "indexer_scores")
TOPK_POSITIONS = _operator("topk_positions", "topk_positions")
INDEXER_TOPK = _operator("indexer_topk", "indexer_topk")
