"""A head's norm and rope. A program takes a block of heads, which may span several tokens."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.runtime.launch import unspecialized
from shared_ops.runtime.triton_helpers import inverse_root, round_to


@unspecialized("length")
class KernelSteps(NamedTuple):
    """A `NormRope`, with its tables' length and strides."""

    weight: Any
    eps: Any
    cos: Any
    sin: Any
    length: Any = None
    cos_row_stride: Any = None
    cos_stride: Any = None
    sin_row_stride: Any = None
    sin_stride: Any = None


@triton.jit
def norm_and_rope(
    x, position, steps, DIM: tl.constexpr, PAIRS: tl.constexpr, INVERSE: tl.constexpr
):
    """x is float32 [rows, columns], zero past DIM, and position is int64 [rows, 1]."""
    if steps.eps is not None:
        x *= inverse_root(tl.sum(x * x, 1) / DIM, steps.eps)[:, None]
    if steps.weight is not None:
        column = tl.arange(0, x.shape[1])
        x *= tl.load(steps.weight + column, mask=column < DIM, other=0.0).to(tl.float32)
    if PAIRS > 0:
        pair = (tl.arange(0, x.shape[1] // 2) - (DIM // 2 - PAIRS)).to(tl.int64)[None, :]
        turns = (pair >= 0) & (pair < PAIRS) & (position >= 0) & (position < steps.length)
        cos = tl.load(steps.cos + position * steps.cos_row_stride + pair * steps.cos_stride, turns)
        sin = tl.load(steps.sin + position * steps.sin_row_stride + pair * steps.sin_stride, turns)
        cos, sin = cos.to(tl.float32), sin.to(tl.float32)
        if INVERSE:
            sin = -sin
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        x = tl.interleave(
            tl.where(turns, even * cos - odd * sin, even),
            tl.where(turns, odd * cos + even * sin, odd),
        )
        x = tl.where(position < steps.length, x, float("nan"))
    return x


@triton.jit(do_not_specialize=("rows",), do_not_specialize_on_alignment=("positions",))
def rope_heads(
    x, positions, steps, out, rows, x_stride, x_head_stride, out_stride, out_head_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, INVERSE: tl.constexpr,
    IN_PLACE: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    token, head, column = row // HEADS, row % HEADS, tl.arange(0, BLOCK_D)[None, :]
    position = tl.load(positions + token, mask=row < rows, other=-1).to(tl.int64)
    changes = (row < rows) & (column < DIM)
    if IN_PLACE and steps.eps is None:  # most of a head then stays as it is
        changes &= (column >= DIM - 2 * PAIRS) | (position < 0) | (position >= steps.length)
    values = tl.load(x + token * x_stride + head * x_head_stride + column, changes, other=0.0)
    result = norm_and_rope(values.to(tl.float32), position, steps, DIM, PAIRS, INVERSE)
    result = round_to(tl.where(position < 0, 0.0, result), out.dtype.element_ty)
    if IN_PLACE:
        tl.debug_barrier()  # another warp may still be loading these values
    tl.store(out + token * out_stride + head * out_head_stride + column, result, changes)
