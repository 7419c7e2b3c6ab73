"""The indexer operators' backends."""

import torch

from shared_ops.runtime.dispatch import Operator, Refusal, reference_backend, triton_backend

# A program holds a whole row, all of a token's heads, and four times the top-k in its registers.
_MAX_ROW = 8192
_MAX_HEADS = 128
_KEY_SIZES = (32, 64, 128)
_MAX_TOPK = 8192


def _row_refusal(device: torch.device, dtype: torch.dtype, dim: int = 128) -> str | None:
    return f"it takes rows of up to {_MAX_ROW} values, not {dim}" if dim > _MAX_ROW else None


def _selection_refusal(
    device: torch.device, dtype: torch.dtype, heads: int = 64, dim: int = 128, topk: int = 2048
) -> str | None:
    if heads > _MAX_HEADS:
        return f"it takes up to {_MAX_HEADS} heads, not {heads}"
    if dim not in _KEY_SIZES:
        return f"its keys must have {' or '.join(map(str, _KEY_SIZES))} values, not {dim}"
    if topk > _MAX_TOPK:
        return f"it takes a topk of up to {_MAX_TOPK}, not {topk}"
    return None


def _operator(name: str, refusal: Refusal) -> Operator:
    return Operator(
        name,
        triton_backend(f"shared_ops.indexer.launch:{name}", refusal=refusal),
        reference_backend(f"shared_ops.indexer.reference:{name}"),
    )


QUANTIZE_E4M3 = _operator("quantize_e4m3", _row_refusal)
WRITE_INDEX_CACHE = _operator("write_index_cache", _row_refusal)
INDEXER_SCORES = _operator("indexer_scores", _selection_refusal)
TOPK_POSITIONS = _operator("topk_positions", _selection_refusal)
INDEXER_TOPK = _operator("indexer_topk", _selection_refusal)
