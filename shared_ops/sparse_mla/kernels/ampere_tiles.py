"""What the `ampere` kernels share: how a step's rows lie over the warps, its loads and its softmax.

A program has four or eight warps, so that one or two take each quarter of a row.
"""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from shared_ops.formats.addressing import is_valid
from shared_ops.runtime.gluon_compat import async_load
from shared_ops.sparse_mla.kernels.common import ROPE, load_slots

_SCAN = gl.constexpr(2048)
QUARTERS = gl.constexpr(4)  # of a row: the first axis of most tiles


@dataclass(frozen=True)
class StepShape:
    """Each is a constexpr."""

    rows: Any
    product: Any
    left: Any
    right: Any
    whole_heads: Any  # for the queries and the output in global memory
    # In these three, the same eight threads have a row to themselves.
    latent_copy: Any
    scale_copy: Any
    slots: Any


@gluon.constexpr_function
def step_shape(warps):
    product = gl.NVMMADistributedLayout([2, 0], [4, 1, warps // 4], [1, 16, 8])
    left, right = (gl.DotOperandLayout(side, product, 2) for side in range(2))
    latent = gl.BlockedLayout([1, 1, 8], [1, 4, 8], [1, warps, 1], [2, 1, 0])
    whole_heads = gl.BlockedLayout([1, 1, 8], [2, 1, 16], [1, warps, 1], [2, 0, 1])
    scale = gl.BlockedLayout([1, 1, 1], [4, 4, 2], [1, warps, 1], [2, 0, 1])
    values = 4 * warps, product, left, right, whole_heads, latent, scale, middle_axis(latent)
    return StepShape(*map(gl.constexpr, values))


@gluon.constexpr_function
def softmax_layout(heads, warps):
    """A thread holds all the quarters of its logits, and a warp all the logits of its heads."""
    threads = [1, heads // warps, 32 * warps // heads]
    return gl.BlockedLayout([4, 1, heads // 8], threads, [1, warps, 1], [2, 1, 0])


@gluon.constexpr_function
def middle_axis(layout):
    return gl.SliceLayout(0, gl.SliceLayout(2, layout))


@gluon.constexpr_function
def swizzled(dtype, width, rank):
    """Rows of up to 128 bytes, which are read and written in runs of eight values."""
    in_a_line = 1024 // (dtype.primitive_bitwidth * width)
    return gl.SwizzledSharedLayout(8, in_a_line, width // 8, list(reversed(range(rank))))


@gluon.jit
def across(values, layout: gl.constexpr):
    """One value for each row or head, as [1, rows, 1]."""
    return gl.convert_layout(values, middle_axis(layout))[None, :][:, :, None]


@gluon.jit
def dims_of(WIDTH: gl.constexpr, layout: gl.constexpr):
    """0 to WIDTH, as [quarters, 1, WIDTH / quarters]."""
    flat: gl.constexpr = gl.SliceLayout(1, layout)
    quarter = gl.arange(0, QUARTERS, gl.SliceLayout(1, flat))[:, None]
    within = gl.arange(0, WIDTH // QUARTERS, gl.SliceLayout(0, flat))[None, :]
    return (quarter * (WIDTH // QUARTERS) + within)[:, None, :]


@gluon.jit
def heads_of(first_head, BLOCK_H: gl.constexpr, layout: gl.constexpr):
    return across(first_head + gl.arange(0, BLOCK_H, middle_axis(layout)), layout)


@gluon.jit
def load_query_part(queries, token, head, heads, FIRST: gl.constexpr, WIDTH: gl.constexpr):
    """[quarters, heads, WIDTH / quarters], in the layout of `head`, which is from `heads_of`."""
    rows = queries.q + token * queries.token_stride + head.to(gl.int64) * queries.head_stride
    layout: gl.constexpr = head.type.layout
    return gl.load(rows + FIRST + dims_of(WIDTH, layout), head < heads, 0.0)


@gluon.jit
def new_ropes(dtype: gl.constexpr, STAGES: gl.constexpr):
    """Row by row: laid out in quarters, a row's copy would write to the same banks four times."""
    ROWS: gl.constexpr = step_shape(gl.num_warps()).rows
    return gl.allocate_shared_memory(dtype, [STAGES, ROWS, ROPE], swizzled(dtype, ROPE, 2))


@gluon.jit
def copy_ropes(ropes, starts, valid):
    layout: gl.constexpr = gl.SliceLayout(0, step_shape(gl.num_warps()).latent_copy)
    per_row: gl.constexpr = gl.SliceLayout(1, layout)
    starts = gl.convert_layout(starts, per_row).to(gl.pointer_type(ropes.dtype))
    sources = starts[:, None] + gl.arange(0, ROPE, gl.SliceLayout(0, layout))[None, :]
    async_load(ropes, sources, gl.convert_layout(valid, per_row)[:, None], cache_modifier=".cg")


@gluon.jit
def rope_operand(ropes):
    """[quarters, 16, rows]"""
    quartered = ropes.reshape([ropes.shape[0], QUARTERS, ROPE // QUARTERS])
    return quartered.permute((1, 2, 0)).load(step_shape(gl.num_warps()).right)


@gluon.jit
def slots_of(columns, step):
    STEP: gl.constexpr = step_shape(gl.num_warps())
    first = columns.start + step * STEP.rows
    return load_slots(columns, first + gl.arange(0, STEP.rows, STEP.slots))


@gluon.jit
def count_steps(cache, columns):
    """The steps up to the last valid column. Short requests end in a long run of −1."""
    flat: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    last = gl.zeros([_SCAN], gl.int32, flat)
    for first in range(columns.start, columns.end, _SCAN):
        scanned = first + gl.arange(0, _SCAN, flat)
        last = gl.where(is_valid(cache, load_slots(columns, scanned)), scanned + 1, last)
    return gl.cdiv(gl.maximum(gl.max(last, 0) - columns.start, 0), step_shape(gl.num_warps()).rows)


@gluon.jit
def softmax_step(logits, totals, old_offset, offset):
    """The new `totals`, the decay of the sums so far, and the weights of `logits` less `offset`."""
    decay, weights = gl.exp2(old_offset - offset), gl.exp2(logits - offset[:, None])
    return totals * decay[:, None] + weights, decay, weights


@gluon.jit
def load_factors(factors):
    """One for each head, from shared memory, to multiply its sums by."""
    product: gl.constexpr = step_shape(gl.num_warps()).product
    return across(factors.load(middle_axis(product)), product)
