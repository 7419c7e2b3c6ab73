"""Sparse MLA's public functions: checks, allocation and dispatch."""

import math
from typing import Any

import torch

from shared_ops.formats import format_named
from shared_ops.formats.page import LATENT_DIM
from shared_ops.runtime.checks import (
    INDEX_DTYPES,
    INT32,
    check_dense_rows,
    check_int,
    check_is_tensor,
    check_tensor,
)
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.replay import replayed
from shared_ops.runtime.torch_ops import opaque_op
from shared_ops.sparse_mla.backends import (
    POSITIONS_TO_SLOTS,
    READ_MLA_CACHE,
    SPARSE_MLA_ATTENTION,
    WRITE_MLA_CACHE,
)
from shared_ops.sparse_mla.call import AttentionCall, SelectedRows


@forward_only
@replayed
def sparse_mla_attention(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    *,
    topk_length: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_kv: torch.Tensor | None = None,
    extra_indices: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    kv_format: str = "plain",
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each token attends to the cache rows that its `indices` name.

    Args:
        q: [tokens, heads, d].
        kv: [pages, page_size, width]. Slot i is kv[i // page_size, i % page_size], and its first
            `d_v` entries are the value.
        indices: int32 slots, [tokens, topk] or [tokens, 1, topk]. One outside the cache is
            skipped, and a repeated one counts twice.
        sm_scale: multiplies the logits; any finite number.
        d_v: the width of the output.
        topk_length: int32 [tokens]; columns from there on are ignored.
        attn_sink: float32 [heads]; one more logit in the softmax's denominator, with no value.
        extra_kv: a second cache in the same format, with its own page size. The rows selected in
            both share one softmax.
        extra_indices: as `indices`, for `extra_kv`, with its own number of columns.
        extra_topk_length: as `topk_length`, for `extra_indices`.
        kv_format: "plain", "fp8_ds_mla", "fp8_ds_mla_pow2", "fp8_nope" or "fp8_dsv4".
        batch_invariant: make a token's result bitwise independent of the rest of the batch.
        out: where to put the output. It must overlap no other argument.
        backend: a backend's name, or None for the fastest that supports the call.

    Returns:
        `out` [tokens, heads, d_v], and the maximum and the natural log-sum-exp of the scaled
        logits, float32 [tokens, heads], without the sink. A token with no valid slot gives 0,
        −inf and +inf.
    """
    check_tensor("q", q, ("tokens", "heads", "d"), FLOAT_DTYPES)
    tokens, heads, width = q.shape
    device = q.device
    _check_cache("", q, kv_format, kv, indices, topk_length)
    if extra_kv is not None or extra_indices is not None or extra_topk_length is not None:
        _check_cache("extra_", q, kv_format, extra_kv, extra_indices, extra_topk_length)
    if isinstance(sm_scale, bool) or not isinstance(sm_scale, float | int):
        raise TypeError(f"sm_scale must be a number; got {type(sm_scale).__name__}")
    check_int("d_v", d_v, 1)
    if d_v > width:
        raise ValueError(f"d_v must be at most q's width, {width}; got {d_v}")
    if attn_sink is not None:
        check_tensor("attn_sink", attn_sink, (heads,), (torch.float32,), device)
    if out is None:
        out = q.new_empty((tokens, heads, d_v))
    else:
        check_tensor("out", out, (tokens, heads, d_v), (q.dtype,), device)
        check_dense_rows("out", out)
    max_logits = q.new_empty((tokens, heads), dtype=torch.float32)
    lse = torch.empty_like(max_logits)
    _attend(
        q, kv, indices, topk_length, extra_kv, extra_indices, extra_topk_length,
        float(sm_scale), attn_sink, kv_format, batch_invariant, out, max_logits, lse, backend,
    )  # fmt: skip
    return out, max_logits, lse


def _check_cache(
    prefix: str, q: torch.Tensor, kv_format: str, kv: Any, indices: Any, topk_length: Any
) -> None:
    tokens, _, width = q.shape
    format_named(kv_format).check(kv, width, q, f"{prefix}kv")
    check_is_tensor(f"{prefix}indices", indices)
    shape = (tokens, 1, "topk") if indices.ndim == 3 else (tokens, "topk")
    check_tensor(f"{prefix}indices", indices, shape, INT32, q.device)
    if topk_length is not None:
        check_tensor(f"{prefix}topk_length", topk_length, (tokens,), INT32, q.device)


@opaque_op("sparse_mla_attention", mutates=("out", "max_logits", "lse"))
def _attend(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    topk_length: torch.Tensor | None,
    extra_kv: torch.Tensor | None,
    extra_indices: torch.Tensor | None,
    extra_topk_length: torch.Tensor | None,
    sm_scale: float,
    attn_sink: torch.Tensor | None,
    kv_format: str,
    batch_invariant: bool,
    out: torch.Tensor,
    max_logits: torch.Tensor,
    lse: torch.Tensor,
    backend: str | None,
) -> None:
    if not math.isfinite(sm_scale):
        raise ValueError(f"sm_scale must be finite; got {sm_scale}")
    page_format = format_named(kv_format)
    cache, extra = SelectedRows(kv, page_format, indices, topk_length), None
    if extra_kv is not None and extra_indices is not None:
        extra = SelectedRows(extra_kv, page_format, extra_indices, extra_topk_length)
    call = AttentionCall(
        q, cache, sm_scale, attn_sink, batch_invariant, out, max_logits, lse, extra
    )
    run = SPARSE_MLA_ATTENTION.select(
        backend,
        q.device,
        q.dtype,
        width=q.shape[2],
        d_v=out.shape[2],
        kv_format=page_format,
        alignment=min(page_format.alignment_of(cache.kv) for cache in call.caches),
    )
    if lse.numel():
        run(call)


def triton_bf16_mla_sparse_interface(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    block_dpe: int = 64,
    attn_sink: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A drop-in for vLLM's function of this name, on the fastest backend.

    Args:
        q, kv, indices, sm_scale, d_v: as for `sparse_mla_attention`.
        block_dpe: the rope's width, which only shapes vLLM's tiles and changes no result.
        attn_sink: as for `sparse_mla_attention`, but it may be padded past the head count.
    """
    check_tensor("q", q, ("tokens", "heads", "d"), FLOAT_DTYPES)
    check_int("block_dpe", block_dpe, 0)
    if attn_sink is not None:
        check_tensor("attn_sink", attn_sink, ("heads",), (torch.float32,))
        attn_sink = attn_sink[: q.shape[1]]
    return sparse_mla_attention(q, kv, indices, sm_scale, d_v, attn_sink=attn_sink)


@forward_only
@replayed
def write_mla_cache(
    latent: torch.Tensor,
    rope: torch.Tensor | None,
    kv: torch.Tensor,
    slots: torch.Tensor,
    *,
    kv_format: str = "plain",
    backend: str | None = None,
) -> None:
    """Store each token's row in its slot of the cache.

    Args:
        latent: [tokens, 512]. For "fp8_dsv4" it is the whole row, with the rope as its last 64.
        rope: [tokens, 64], or None for rows without it.
        kv: [pages, page_size, width], written in place.
        slots: int32 or int64 [tokens]. One outside the cache is padding, and is skipped. A slot
            named twice holds no defined row.
        kv_format: "plain", "fp8_ds_mla", "fp8_ds_mla_pow2", "fp8_nope" or "fp8_dsv4".
        backend: a backend's name, or None for the fastest that supports the call.
    """
    check_tensor("latent", latent, ("tokens", "latent_dim"), FLOAT_DTYPES)
    tokens, width = latent.shape
    page_format = format_named(kv_format)
    if page_format.widths and width != LATENT_DIM:
        raise ValueError(f"latent must be {LATENT_DIM} wide for {kv_format}; got {width}")
    if rope is not None:
        check_tensor("rope", rope, (tokens, "rope_dim"), (latent.dtype,), latent.device)
        width += rope.shape[1]
        rope = rope if rope.shape[1] else None
    page_format.check(kv, width, latent)
    check_tensor("slots", slots, (tokens,), INDEX_DTYPES, latent.device)
    _write(latent, rope, kv, slots, kv_format, backend)


@opaque_op("write_mla_cache", mutates=("kv",))
def _write(
    latent: torch.Tensor,
    rope: torch.Tensor | None,
    kv: torch.Tensor,
    slots: torch.Tensor,
    kv_format: str,
    backend: str | None,
) -> None:
    page_format = format_named(kv_format)
    traits = {"kv_format": page_format, "alignment": page_format.alignment_of(kv)}
    run = WRITE_MLA_CACHE.select(backend, kv.device, latent.dtype, **traits)
    if latent.numel() and kv.numel():
        run(latent, rope, kv, page_format, slots)


@forward_only
@replayed
def read_mla_cache(
    kv: torch.Tensor,
    slots: torch.Tensor,
    out: torch.Tensor,
    *,
    kv_format: str = "plain",
    backend: str | None = None,
) -> None:
    """Decode the row in each slot of the cache.

    Args:
        kv: [pages, page_size, width].
        slots: int32 or int64 [tokens]. One outside the cache gives zeros.
        out: [tokens, d], written in place. An fp8 row's value beyond float16 is NaN in that dtype.
        kv_format: as for `write_mla_cache`.
        backend: a backend's name, or None for the fastest that supports the call.
    """
    check_tensor("out", out, ("tokens", "d"), FLOAT_DTYPES)
    check_dense_rows("out", out)
    format_named(kv_format).check(kv, out.shape[1], out)
    check_tensor("slots", slots, (out.shape[0],), INDEX_DTYPES, out.device)
    _read(kv, slots, out, kv_format, backend)


@opaque_op("read_mla_cache", mutates=("out",))
def _read(
    kv: torch.Tensor, slots: torch.Tensor, out: torch.Tensor, kv_format: str, backend: str | None
) -> None:
    page_format = format_named(kv_format)
    traits = {"kv_format": page_format, "alignment": page_format.alignment_of(kv)}
    run = READ_MLA_CACHE.select(backend, kv.device, out.dtype, width=out.shape[1], **traits)
    if out.numel() and kv.numel():
        run(kv, page_format, slots, out)
    else:
        out.zero_()


@forward_only
@replayed
def positions_to_slots(
    positions: torch.Tensor,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    page_size: int,
    *,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Turn positions within a request into cache slots.

    Args:
        positions: int32 [tokens, topk].
        block_table: [requests, pages], each request's pages.
        request_ids: [tokens], each token's row of the table.
        page_size: the rows of a page.
        out: where to put the slots. It may be `positions` itself.
        backend: a backend's name, or None for the fastest that supports the call.

    Returns:
        int32 [tokens, topk]; −1 where the position, the request or the page is out of range.
    """
    check_tensor("positions", positions, ("tokens", "topk"), INT32)
    device = positions.device
    check_tensor("block_table", block_table, ("requests", "pages"), INDEX_DTYPES, device)
    check_tensor("request_ids", request_ids, (positions.shape[0],), INDEX_DTYPES, device)
    check_int("page_size", page_size, 1)
    if out is None:
        out = positions.new_empty(positions.shape)
    else:
        check_tensor("out", out, tuple(positions.shape), INT32, device)
        check_dense_rows("out", out)
    _map(positions, block_table, request_ids, page_size, out, backend)
    return out


@opaque_op("positions_to_slots", mutates=("out",), in_place=("positions",))
def _map(
    positions: torch.Tensor,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    page_size: int,
    out: torch.Tensor,
    backend: str | None,
) -> None:
    run = POSITIONS_TO_SLOTS.select(backend, out.device, out.dtype)
    if out.numel() and block_table.numel():
        run(positions, block_table, request_ids, page_size, out)
    else:
        out.fill_(-1)
