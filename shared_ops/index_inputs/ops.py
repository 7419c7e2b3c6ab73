"""The public functions for the indexer's inputs: checks, allocation and dispatch."""

import torch

from shared_ops.formats.index_page import E4M3, check_cache
from shared_ops.index_inputs.backends import PREPARE_INDEX_INPUTS, QUANTIZE_E4M3, WRITE_INDEX_CACHE
from shared_ops.index_inputs.call import Steps
from shared_ops.rope.call import check_rope
from shared_ops.runtime.checks import (
    INDEX_DTYPES,
    check_flag,
    check_is_tensor,
    check_positive,
    check_tensor,
)
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.replay import replayed
from shared_ops.runtime.torch_ops import opaque_op


@forward_only
@replayed
def quantize_e4m3(
    x: torch.Tensor, *, backend: str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Round each row to e4m3, under the smallest power-of-two scale that brings it within range.

    Args:
        x: [..., dim]. A row that holds NaN or an infinity comes back as zeros with a NaN scale.
        backend: a backend's name, or None for the fastest that supports the call.

    Returns:
        The e4m3 values, and float32 scales [...] to multiply each row by.
    """
    check_is_tensor("x", x)
    check_tensor("x", x, (*("rows",) * (x.ndim - 1), "dim"), FLOAT_DTYPES)
    _check_has_columns("x", x)
    return _quantize_rows(x, None, backend)


@forward_only
@replayed
def quantize_index_queries(
    q: torch.Tensor, weights: torch.Tensor, *, backend: str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Round the indexer's queries as `quantize_e4m3` does, and fold their scales into the weights.

    Args:
        q: [tokens, heads, dim].
        weights: [tokens, heads], each head's share of a score.
        backend: a backend's name, or None for the fastest that supports the call.

    Returns:
        q in e4m3, and the weights in float32: the first two arguments of `indexer_topk`.
    """
    _check_queries(q, weights)
    return _quantize_rows(q, weights, backend)


@forward_only
@replayed
def write_index_cache(
    k: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, *, backend: str | None = None
) -> None:
    """Round each token's key as `quantize_e4m3` does, and store it in its slot.

    Args:
        k: [tokens, dim].
        cache: uint8 [pages, page_size, dim + 4], written in place.
        slots: int32 or int64 [tokens]. One outside the cache is skipped. No other may repeat.
        backend: a backend's name, or None for the fastest that supports the call.
    """
    check_tensor("k", k, ("tokens", "dim"), FLOAT_DTYPES)
    check_cache(cache, k.shape[1], k.device)
    check_tensor("slots", slots, (k.shape[0],), INDEX_DTYPES, k.device)
    _write_index_cache(k, cache, slots, backend)


@forward_only
@replayed
def prepare_index_inputs(
    q: torch.Tensor,
    k: torch.Tensor,
    weights: torch.Tensor,
    positions: torch.Tensor,
    rope: tuple[torch.Tensor, ...],
    norm: tuple[torch.Tensor, torch.Tensor],
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    norm_eps: float,
    interleaved: bool,
    hadamard: bool = False,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """All between the projections and the scores, for DeepSeek V3.2's and GLM-5's indexer.

    The key passes a layer norm. Rope turns the first channels of the key and of each query. The
    queries are then rounded as `quantize_index_queries` does, and the key is stored as
    `write_index_cache` does.

    Args:
        q, weights: [tokens, heads, dim] and [tokens, heads].
        k: [tokens, dim], in the dtype of q.
        positions: int32 or int64 [tokens]. One outside the tables gives NaN.
        rope: the cosines and the sines, each [positions, pairs].
        norm: the layer norm's weight and bias, each [dim].
        cache, slots: as for `write_index_cache`.
        norm_eps: what the norm adds to the variance.
        interleaved: a pair is two adjacent channels. Otherwise it is i and i + pairs.
        hadamard: rotate queries and keys after rope, as SGLang does. dim must be a power of two.
        backend: a backend's name, or None for the fastest that supports the call.

    Returns:
        The first two arguments of `indexer_topk`.
    """
    _check_queries(q, weights)
    (tokens, heads, dim), device = q.shape, q.device
    check_tensor("k", k, (tokens, dim), (q.dtype,), device)
    check_tensor("positions", positions, (tokens,), INDEX_DTYPES, device)
    check_cache(cache, dim, device)
    check_tensor("slots", slots, (tokens,), INDEX_DTYPES, device)
    check_rope(rope, dim, device)
    for name, tensor in zip(("weight", "bias"), norm, strict=True):
        check_tensor(f"norm's {name}", tensor, (dim,), FLOAT_DTYPES, device)
    check_positive("norm_eps", norm_eps)
    check_flag("interleaved", interleaved)
    check_flag("hadamard", hadamard)
    if hadamard and dim & (dim - 1):
        raise ValueError(f"hadamard needs a dim that is a power of two; got {dim}")
    values = q.new_empty(q.shape, dtype=E4M3)
    scales = q.new_empty((tokens, heads), dtype=torch.float32)
    steps = Steps(rope[0], rope[1], *norm, float(norm_eps), interleaved, hadamard)
    _prepare(q, k, weights, positions, *steps, values, scales, cache, slots, backend)
    return values, scales


def _check_queries(q: torch.Tensor, weights: torch.Tensor) -> None:
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOAT_DTYPES)
    _check_has_columns("q", q)
    check_tensor("weights", weights, tuple(q.shape[:2]), FLOAT_DTYPES, q.device)


def _check_has_columns(name: str, x: torch.Tensor) -> None:
    if x.shape[-1] == 0:
        raise ValueError(f"{name} must have at least one value in its last dimension")


def _quantize_rows(
    x: torch.Tensor, weights: torch.Tensor | None, backend: str | None
) -> tuple[torch.Tensor, torch.Tensor]:
    values = x.new_empty(x.shape, dtype=E4M3)
    scales = x.new_empty(x.shape[:-1], dtype=torch.float32)
    _quantize(x, weights, values, scales, backend)
    return values, scales


@opaque_op("quantize_e4m3", mutates=("values", "scales"))
def _quantize(
    x: torch.Tensor,
    weights: torch.Tensor | None,
    values: torch.Tensor,
    scales: torch.Tensor,
    backend: str | None,
) -> None:
    run = QUANTIZE_E4M3.select(backend, x.device, x.dtype, dim=x.shape[-1])
    if x.numel():
        rows = x if x.ndim == 3 else x.reshape(-1, 1, x.shape[-1])
        run(rows, weights, values.view(rows.shape), scales.view(rows.shape[:2]))


@opaque_op("write_index_cache", mutates=("cache",))
def _write_index_cache(
    k: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, backend: str | None
) -> None:
    run = WRITE_INDEX_CACHE.select(backend, k.device, k.dtype, dim=k.shape[1])
    if k.numel() and cache.numel():
        run(k, cache, slots)


@opaque_op("prepare_index_inputs", mutates=("values", "scales", "cache"))
def _prepare(
    q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, positions: torch.Tensor,
    cos: torch.Tensor, sin: torch.Tensor, norm_weight: torch.Tensor, norm_bias: torch.Tensor,
    norm_eps: float, interleaved: bool, hadamard: bool,
    values: torch.Tensor, scales: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor,
    backend: str | None,
) -> None:  # fmt: skip
    run = PREPARE_INDEX_INPUTS.select(backend, q.device, q.dtype, dim=q.shape[2])
    if len(q):
        steps = Steps(cos, sin, norm_weight, norm_bias, norm_eps, interleaved, hadamard)
        run(q, k, weights, positions, steps, values, scales, cache, slots)
