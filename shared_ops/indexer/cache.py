"""Rounding the indexer's queries and keys to fp8, and caching the keys."""

import torch

from shared_ops.indexer.backends import QUANTIZE_E4M3, WRITE_INDEX_CACHE
from shared_ops.indexer.layout import E4M3, check_cache
from shared_ops.runtime.checks import INDEX_DTYPES, check_is_tensor, check_tensor
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.torch_ops import opaque_op


@forward_only
def quantize_e4m3(
    x: torch.Tensor, *, backend: str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """x [..., dim] as e4m3 values, and an fp32 scale [...] to multiply each row by.

    The scale is the smallest power of two that brings the row within e4m3's range. A row
    that holds NaN or an infinity comes back as zeros with a NaN scale.
    """
    check_is_tensor("x", x)
    check_tensor("x", x, (*("rows",) * (x.ndim - 1), "dim"), FLOAT_DTYPES)
    _check_has_columns("x", x)
    return _quantize_rows(x, None, backend)


@forward_only
def quantize_index_queries(
    q: torch.Tensor, weights: torch.Tensor, *, backend: str | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """q [tokens, heads, dim] as e4m3, and fp32 weights [tokens, heads] that carry its scales."""
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOAT_DTYPES)
    _check_has_columns("q", q)
    check_tensor("weights", weights, tuple(q.shape[:2]), FLOAT_DTYPES, q.device)
    return _quantize_rows(q, weights, backend)


@forward_only
def write_index_cache(
    k: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, *, backend: str | None = None
) -> None:
    """Quantize k [tokens, dim] into `slots` of the cache, uint8 [pages, page_size, dim + 4].

    A slot below 0 or past the cache is skipped. No other slot may be named twice.
    """
    check_tensor("k", k, ("tokens", "dim"), FLOAT_DTYPES)
    check_cache(cache, k.shape[1], k.device)
    check_tensor("slots", slots, (k.shape[0],), INDEX_DTYPES, k.device)
    _write_index_cache(k, cache, slots, backend)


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
