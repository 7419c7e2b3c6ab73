"""How the `ampere` kernels lay a step's rows over their eight warps, by quarters of a row."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from shared_ops.formats.addressing import is_valid
from shared_ops.sparse_mla.kernels.common import load_slots

ROWS = gl.constexpr(32)  # of a step
_SCAN = gl.constexpr(2048)
QUARTERS = gl.constexpr(4)  # of a row: the first axis of most tiles

PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 2], [1, 16, 8]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, PRODUCT.value, 2))
RIGHT = gl.constexpr(gl.DotOperandLayout(1, PRODUCT.value, 2))
# In both, the same eight threads have a row to themselves.
LATENT_COPY = gl.constexpr(gl.BlockedLayout([1, 1, 8], [1, 4, 8], [1, 8, 1], [2, 1, 0]))
ROPE_COPY = gl.constexpr(gl.BlockedLayout([1, 1, 8], [4, 4, 2], [1, 8, 1], [2, 0, 1]))
SLOTS = gl.constexpr(gl.SliceLayout(0, gl.SliceLayout(2, LATENT_COPY.value)))
_FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


@gluon.constexpr_function
def softmax_layout(heads):
    """A thread holds all the quarters of its logits, and a warp all the logits of its heads."""
    per_warp = heads // 8
    return gl.BlockedLayout([4, 1, per_warp], [1, per_warp, 32 // per_warp], [1, 8, 1], [2, 1, 0])


@gluon.constexpr_function
def middle_axis(layout):
    return gl.SliceLayout(0, gl.SliceLayout(2, layout))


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
def slots_of(columns, step, layout: gl.constexpr):
    return load_slots(columns, columns.start + step * ROWS + gl.arange(0, ROWS, layout))


@gluon.jit
def count_steps(cache, columns):
    """The steps up to the last valid column. Short requests end in a long run of −1."""
    last = gl.zeros([_SCAN], gl.int32, _FLAT)
    for first in range(columns.start, columns.end, _SCAN):
        scanned = first + gl.arange(0, _SCAN, _FLAT)
        last = gl.where(is_valid(cache, load_slots(columns, scanned)), scanned + 1, last)
    return gl.cdiv(gl.maximum(gl.max(last, 0) - columns.start, 0), ROWS)
