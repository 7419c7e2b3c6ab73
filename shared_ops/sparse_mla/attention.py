"""Sparse MLA attention: the public functions."""

import math

import torch

from shared_ops.runtime.checks import (
    INT32,
    check_dense_rows,
    check_int,
    check_is_tensor,
    check_tensor,
)
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.torch_ops import opaque_op
from shared_ops.sparse_mla.backends import SPARSE_MLA_ATTENTION
from shared_ops.sparse_mla.call import AttentionCall
from shared_ops.sparse_mla.formats import PLAIN, check_cache, row_alignment


@forward_only
def sparse_mla_attention(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    *,
    topk_length: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    kv_format: str = PLAIN,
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
        topk_length: int32 [tokens]; columns from there on are ignored.
        attn_sink: float32 [heads]; one more logit in the softmax's denominator, with no value.
        kv_format: "plain" or "fp8_ds_mla".
        batch_invariant: make a token's result bitwise independent of the rest of the batch.

    Returns:
        `out` [tokens, heads, d_v], and the maximum and the natural log-sum-exp of the scaled
        logits, float32 [tokens, heads], without the sink. A token with no valid slot gives 0,
        −inf and +inf.
    """
    check_tensor("q", q, ("tokens", "heads", "d"), FLOAT_DTYPES)
    tokens, heads, width = q.shape
    device = q.device
    check_cache(kv, kv_format, width, q)
    check_is_tensor("indices", indices)
    shape = (tokens, 1, "topk") if indices.ndim == 3 else (tokens, "topk")
    check_tensor("indices", indices, shape, INT32, device)
    if isinstance(sm_scale, bool) or not isinstance(sm_scale, float | int):
        raise TypeError(f"sm_scale must be a number; got {type(sm_scale).__name__}")
    check_int("d_v", d_v, 1)
    if d_v > width:
        raise ValueError(f"d_v must be at most q's width, {width}; got {d_v}")
    if topk_length is not None:
        check_tensor("topk_length", topk_length, (tokens,), INT32, device)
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
        q, kv, indices, float(sm_scale), topk_length, attn_sink, kv_format, batch_invariant,
        out, max_logits, lse, backend,
    )  # fmt: skip
    return out, max_logits, lse


@opaque_op("sparse_mla_attention", mutates=("out", "max_logits", "lse"))
def _attend(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    topk_length: torch.Tensor | None,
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
    run = SPARSE_MLA_ATTENTION.select(
        backend,
        q.device,
        q.dtype,
        width=q.shape[2],
        d_v=out.shape[2],
        kv_format=kv_format,
        alignment=row_alignment(kv),
    )
    call = AttentionCall(
        q, kv, indices, sm_scale, topk_length, attn_sink, kv_format, batch_invariant,
        out, max_logits, lse,
    )  # fmt: skip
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

    `block_dpe`, the width of the rope part, only shapes vLLM's tiles and changes no result. As in
    vLLM, `attn_sink` may be padded past the head count.
    """
    check_tensor("q", q, ("tokens", "heads", "d"), FLOAT_DTYPES)
    check_int("block_dpe", block_dpe, 0)
    if attn_sink is not None:
        check_tensor("attn_sink", attn_sink, ("heads",), (torch.float32,))
        attn_sink = attn_sink[: q.shape[1]]
    return sparse_mla_attention(q, kv, indices, sm_scale, d_v, attn_sink=attn_sink)
