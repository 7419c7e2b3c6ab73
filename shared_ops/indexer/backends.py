"""The indexer operators' backends."""

from typing import Any

import torch

from shared_ops.indexer.tuning import KEYS_PER_TILE
from shared_ops.runtime.dispatch import (
    Backend,
    Operator,
    Refusal,
    hopper_backend,
    reference_backend,
    triton_backend,
)

# A program holds all of a token's heads, and three times the top-k, in its registers.
_MAX_HEADS = 128
_KEY_SIZES = (32, 64, 128)
_MAX_TOPK = 8192


def _selection_refusal(
    device: torch.device,
    dtype: torch.dtype,
    heads: int = 64,
    dim: int = 128,
    topk: int = 2048,
    **traits: Any,
) -> str | None:
    if heads > _MAX_HEADS:
        return f"it takes up to {_MAX_HEADS} heads, not {heads}"
    if dim not in _KEY_SIZES:
        return f"its keys must have {' or '.join(map(str, _KEY_SIZES))} values, not {dim}"
    if topk > _MAX_TOPK:
        return f"it takes a topk of up to {_MAX_TOPK}, not {topk}"
    return None


def _hopper_refusal(
    device: torch.device,
    dtype: torch.dtype,
    heads: int = 64,
    dim: int = 128,
    page_size: int = KEYS_PER_TILE,
    aligned: bool = True,
    **traits: Any,
) -> str | None:
    if heads > 64 or dim != 128:
        return f"it takes up to 64 heads of 128 values, not {heads} of {dim}"
    if page_size % KEYS_PER_TILE:
        return f"a page must hold a multiple of {KEYS_PER_TILE} keys, not {page_size}"
    if not aligned:
        return "the addresses and strides of q and cache must be multiples of 16"
    return _selection_refusal(device, dtype, **traits)


def _operator(name: str, refusal: Refusal, *faster: Backend) -> Operator:
    return Operator(
        name,
        *faster,
        triton_backend(f"shared_ops.indexer.portable:{name}", refusal=refusal),
        reference_backend(f"shared_ops.indexer.reference:{name}"),
    )


def _scoring_operator(name: str) -> Operator:
    hopper = hopper_backend(f"shared_ops.indexer.hopper:{name}", refusal=_hopper_refusal)
    return _operator(name, _selection_refusal, hopper)


INDEXER_SCORES = _scoring_operator("indexer_scores")
TOPK_POSITIONS = _operator("topk_positions", _selection_refusal)
INDEXER_TOPK = _scoring_operator("indexer_topk")
