"""Putting the caller's tensors in the terms that the kernels address them by."""

from functools import cache
from typing import Any

import torch

from shared_ops.encoder.segments import lengths_from_offsets
from shared_ops.runtime.checks import dense_rows

_VECTOR = 8  # elements in a 16-byte load
_MAX_ROW_STRIDE = 1 << 23  # offsets inside one tile are 32-bit; those between tiles are not
_MIN_TILE = 16

# Options for `jit`, so that a new size or layout compiles nothing.
UNSPECIALIZED = {
    "do_not_specialize": (
        *("segments", "queries", "keys"),
        *(f"{x}_{axis}_stride" for x in "qkv" for axis in ("batch", "row", "head")),
    ),
    "do_not_specialize_on_alignment": ("q_offsets_ptr", "k_offsets_ptr"),
}


@cache
def split_head(head_size: int) -> tuple[int, int]:
    """Two power-of-two widths that cover a head: 64 + 16 for 72 or 80. The second may be 0."""
    whole = max(_MIN_TILE, 1 << (head_size - 1).bit_length())
    rest = max(_MIN_TILE, 1 << (head_size - whole // 2 - 1).bit_length())
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def kernel_arguments(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    aligned: bool = False,
) -> tuple[tuple[Any, ...], int]:
    """What both kernels take, up to the scale; and the unit that the strides in it count.

    Triton widens its loads only for strides that it knows to divide by 16, which 72 does not.
    Multiplying by a constant unit inside the kernel tells it enough. With `aligned`, a tensor that
    does not allow 16-byte loads is copied.
    """
    tensors, strides, unit = [], [], _VECTOR
    for tensor in (q, k, v):
        batch, row, head, column = (0, *tensor.stride())[-4:]
        ragged = (batch | row | head) % _VECTOR
        if (
            column != 1
            or row >= _MAX_ROW_STRIDE
            or (aligned and (ragged or tensor.data_ptr() % 16))
        ):
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            batch, row, head, column = (0, *tensor.stride())[-4:]
            ragged = (batch | row | head) % _VECTOR
        if ragged:
            unit = 1
        tensors.append(tensor)
        strides += batch, row, head
    queries, keys = q.shape[-3], k.shape[-3]
    if cu_seqlens is None or cu_seqlens_k is None:
        segments = q.shape[0]
    else:
        segments, shared = cu_seqlens.shape[0] - 1, cu_seqlens_k is cu_seqlens and queries == keys
        cu_seqlens = _device_offsets("cu_seqlens", cu_seqlens, q)
        cu_seqlens_k = cu_seqlens if shared else _device_offsets("cu_seqlens_k", cu_seqlens_k, k)
    strides = [stride // unit for stride in strides]
    return (*tensors, out, cu_seqlens, cu_seqlens_k, *strides, segments, queries, keys), unit


def _device_offsets(name: str, offsets: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The offsets beside their tokens. Those given on the host are checked: that needs no sync."""
    if offsets.is_cpu:
        lengths_from_offsets(offsets.tolist(), len(tokens), name)
        offsets = offsets.to(tokens.device)
    return dense_rows(offsets)
