"""The public function: checks, then dispatch."""

import math

import torch

from shared_ops.encoder.backends import ENCODER_ATTENTION, MAX_HEAD_SIZE
from shared_ops.encoder.call import EncoderCall
from shared_ops.runtime.checks import INDEX_DTYPES, check_int, check_is_tensor, check_tensor
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.torch_ops import opaque_op


@forward_only
def encoder_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    *,
    cu_seqlens_k: torch.Tensor | None = None,
    max_seqlen: int | None = None,
    scale: float | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Attention without a mask: each segment sees all of itself and nothing else.

    Args:
        q: `[tokens, heads, d]` with `cu_seqlens`, or `[batch, length, heads, d]` without;
            `d` up to 256. It may be a strided slice of a fused QKV, as may `k` and `v`.
        k, v: As `q`, but they may have fewer heads and another length.
        cu_seqlens: `[segments + 1]` offsets from 0, on `q`'s device or the CPU. Empty segments
            are legal. Offsets that do not start at 0, decrease, or end past the last token are
            refused; where that would take a sync, the whole result is NaN.
        cu_seqlens_k: The offsets into `k` and `v`, where they differ from the queries'.
        max_seqlen: The longest segment. It only guides tuning; 0 means unknown.
        scale: Multiplies the logits; `d ** -0.5` by default.
        backend: A backend's name, or None for the fastest that supports the call.

    Returns:
        A contiguous tensor of `q`'s shape and dtype. Rows past `cu_seqlens[-1]`, and rows of a
        segment without keys, are zeros.
    """
    _check_tensors(q, k, v, packed=cu_seqlens is not None)
    _check_offsets(q, k, cu_seqlens, cu_seqlens_k)
    if max_seqlen is not None:
        check_int("max_seqlen", max_seqlen, 0)
    if scale is None:
        scale = q.shape[-1] ** -0.5
    elif isinstance(scale, bool) or not isinstance(scale, int | float):
        raise TypeError(f"scale must be a number; got {type(scale).__name__}")
    elif not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite; got {scale}")

    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    if cu_seqlens_k is None:
        cu_seqlens_k = cu_seqlens
    _launch(q, k, v, out, cu_seqlens, cu_seqlens_k, max_seqlen or 0, float(scale), backend)
    return out


@opaque_op("encoder_attention", mutates=("out",))
def _launch(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    max_seqlen: int,
    scale: float,
    backend: str | None,
) -> None:
    keys = k.shape[-3]
    longest = keys if cu_seqlens is None else max_seqlen or keys // max(cu_seqlens.shape[0] - 1, 1)
    attend = ENCODER_ATTENTION.select(backend, q.device, q.dtype, head_size=q.shape[-1])
    if q.numel() and k.numel():
        attend(EncoderCall(q, k, v, out, cu_seqlens, cu_seqlens_k, longest, scale))
    else:
        out.zero_()


def _check_tensors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, packed: bool) -> None:
    check_is_tensor("q", q)
    check_is_tensor("k", k)
    q_shape, k_shape, dtype, device = q.shape, k.shape, q.dtype, q.device
    if len(q_shape) != (3 if packed else 4):
        raise ValueError(
            "q must be [tokens, heads, d] with cu_seqlens, or [batch, length, heads, d] without; "
            f"got {list(q_shape)} {'with' if packed else 'without'} cu_seqlens"
        )
    check_tensor("q", q, q_shape, FLOAT_DTYPES)
    heads, head_size = q_shape[-2], q_shape[-1]
    if not 1 <= head_size <= MAX_HEAD_SIZE:
        raise ValueError(f"q's head size must be from 1 to {MAX_HEAD_SIZE}; got {head_size}")
    rows = ("tokens",) if packed else (q_shape[0], "length")
    check_tensor("k", k, (*rows, "kv_heads", head_size), (dtype,), device)
    check_tensor("v", v, k_shape, (dtype,), device)
    if not k_shape[-2] or heads % k_shape[-2]:
        raise ValueError(f"k's {k_shape[-2]} heads must divide q's {heads}")


def _check_offsets(
    q: torch.Tensor,
    k: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
) -> None:
    if cu_seqlens is None:
        if cu_seqlens_k is not None:
            raise ValueError("cu_seqlens_k needs cu_seqlens")
        return
    _check_offset_tensor("cu_seqlens", cu_seqlens, "segments + 1", q.device)
    if not cu_seqlens.shape[0]:
        raise ValueError("cu_seqlens must hold at least its leading 0")
    if cu_seqlens_k is not None:
        _check_offset_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens.shape[0], q.device)
    elif k.shape[0] != q.shape[0]:
        raise ValueError(f"k has {k.shape[0]} tokens and q has {q.shape[0]}: pass cu_seqlens_k")


def _check_offset_tensor(
    name: str, offsets: torch.Tensor, size: int | str, device: torch.device
) -> None:
    check_is_tensor(name, offsets)
    check_tensor(name, offsets, (size,), INDEX_DTYPES, None if offsets.is_cpu else device)
