"""The public function: checks, then dispatch."""

import math

import torch

from shared_ops.encoder.backends import ENCODER_ATTENTION, MAX_HEAD_SIZE
from shared_ops.encoder.call import EncoderCall
from shared_ops.runtime.checks import INDEX_DTYPES, check_int, check_is_tensor, check_tensor
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.replay import replayed
from shared_ops.runtime.torch_ops import opaque_op

_NO_WINDOW = (-1, -1)


@forward_only
@replayed
def encoder_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    *,
    cu_seqlens_k: torch.Tensor | None = None,
    max_seqlen: int | None = None,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    sinks: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Bidirectional attention: each segment sees all of itself, or a window, and nothing else.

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
        window: `(left, right)`: a query sees the keys of its segment from `left` before it to
            `right` after it, inclusive; −1 is unbounded. Where a segment's queries and keys differ
            in number, the last query stands at the last key, as in FlashAttention.
        sinks: float32 `[heads]`: one more logit, which `scale` does not multiply, in each head's
            softmax denominator.
        backend: A backend's name, or None for the fastest that supports the call.

    Returns:
        A contiguous tensor of `q`'s shape and dtype. Rows past `cu_seqlens[-1]`, and rows that
        see no key, are zeros.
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
    left, right = _checked_window(window)
    if sinks is not None:
        check_tensor("sinks", sinks, (q.shape[-2],), (torch.float32,), q.device)

    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    if cu_seqlens_k is None:
        cu_seqlens_k = cu_seqlens
    options = max_seqlen or 0, float(scale), left, right, sinks, backend
    _launch(q, k, v, out, cu_seqlens, cu_seqlens_k, *options)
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
    left: int,
    right: int,
    sinks: torch.Tensor | None,
    backend: str | None,
) -> None:
    queries, keys = q.shape[-3], k.shape[-3]
    longest = keys if cu_seqlens is None else max_seqlen or keys // max(cu_seqlens.shape[0] - 1, 1)
    window = None
    if (left, right) != _NO_WINDOW:
        window = (left if 0 <= left < keys else keys, right if 0 <= right < queries else queries)
    traits = {"head_size": q.shape[-1], "window": window is not None, "sinks": sinks is not None}
    attend = ENCODER_ATTENTION.select(backend, q.device, q.dtype, **traits)
    if q.numel() and k.numel():
        attend(EncoderCall(q, k, v, out, cu_seqlens, cu_seqlens_k, longest, scale, window, sinks))
    else:
        out.zero_()


def _checked_window(window: tuple[int, int] | None) -> tuple[int, int]:
    if window is None:
        return _NO_WINDOW
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right); got {window!r}")
    check_int("window's left side", window[0], -1)
    check_int("window's right side", window[1], -1)
    return window[0], window[1]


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
