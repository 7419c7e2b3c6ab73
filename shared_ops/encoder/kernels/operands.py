"""Putting the caller's tensors in the terms that the kernels address them by."""

from typing import Any

import torch

from shared_ops.encoder.problem import Problem
from shared_ops.encoder.segments import lengths_from_offsets
from shared_ops.runtime.checks import dense_rows

_VECTOR = 8  # elements in a 16-byte load
_MAX_ROW_STRIDE = 1 << 23  # offsets inside one tile are 32-bit; those between tiles are not

# Options for `jit`, so that a new size or layout compiles nothing.
UNSPECIALIZED = {
    "do_not_specialize": (
        *("segments", "queries", "keys"),
        *(f"{x}_{axis}_stride" for x in "qkv" for axis in ("batch", "row", "head")),
    ),
    "do_not_specialize_on_alignment": ("q_offsets_ptr", "k_offsets_ptr"),
}


def _in_units(*layouts: tuple[int, ...]) -> tuple[list[int], int]:
    """Each tensor's (batch, row, head) strides and their unit, which is 0 if they cannot be used.

    Triton widens its loads only for strides that it knows to divide by 16, which 72 does not.
    Multiplying by a constant unit inside the kernel tells it enough.
    """
    if any(layout[-1] != 1 or layout[-3] >= _MAX_ROW_STRIDE for layout in layouts):
        return [], 0
    strides = [stride for layout in layouts for stride in (0, *layout)[-4:-1]]
    unit = 1 if any(stride % _VECTOR for stride in strides) else _VECTOR
    return [stride // unit for stride in strides], unit


def kernel_arguments(problem: Problem, aligned: bool = False) -> tuple[tuple[Any, ...], int]:
    """What both kernels take, and the unit that the strides in it count.

    With `aligned`, inputs that do not allow 16-byte loads are copied.
    """
    q, k, v, out, cu_seqlens, cu_seqlens_k, _, scale = problem
    strides, unit = _in_units(q.stride(), k.stride(), v.stride())
    if not unit or (aligned and (unit == 1 or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16)):
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
        strides, unit = _in_units(q.stride(), k.stride(), v.stride())
    queries, keys = q.shape[-3], k.shape[-3]
    if cu_seqlens is None or cu_seqlens_k is None:
        segments = q.shape[0]
    else:
        segments, shared = cu_seqlens.shape[0] - 1, cu_seqlens_k is cu_seqlens and queries == keys
        cu_seqlens = _device_offsets("cu_seqlens", cu_seqlens, q)
        cu_seqlens_k = cu_seqlens if shared else _device_offsets("cu_seqlens_k", cu_seqlens_k, k)
    return (q, k, v, out, cu_seqlens, cu_seqlens_k, *strides, segments, queries, keys, scale), unit


def _device_offsets(name: str, offsets: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The offsets beside their tokens. Those given on the host are checked: that needs no sync."""
    if offsets.is_cpu:
        lengths_from_offsets(offsets.tolist(), len(tokens), name)
        offsets = offsets.to(tokens.device)
    return dense_rows(offsets)
