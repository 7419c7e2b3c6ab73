"""A pipeline whose stages each hold some rows of one head, and the producer's copies into them."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from shared_ops.runtime.gluon_compat import async_load
from shared_ops.runtime.gluon_helpers import pinned
from shared_ops.runtime.pipeline import commit_copies, new_pipeline

UNIT = gl.constexpr(8)  # strides count 16 bytes


class Ring(NamedTuple):
    main: Any  # [stages, rows, MAIN]
    rest: Any  # [stages, rows, REST]; `main` again for a head that needs no more
    pipeline: Any


@gluon.constexpr_function
def row_layout(width):
    """16 bytes a thread, for one warpgroup."""
    across = min(width // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])


@gluon.constexpr_function
def _swizzled(width):
    return gl.NVMMASharedLayout(min(2 * width, 128), 16, rank=2)


@gluon.jit
def new_ring(
    dtype: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr,
    MAIN: gl.constexpr, REST: gl.constexpr, FILLS: gl.constexpr, CONSUMERS: gl.constexpr,
):  # fmt: skip
    main = gl.allocate_shared_memory(dtype, [STAGES, ROWS, MAIN], _swizzled(MAIN))
    rest = gl.allocate_shared_memory(dtype, [STAGES, ROWS, REST], _swizzled(REST)) if REST else main
    return Ring(main, rest, new_pipeline(STAGES, FILLS, CONSUMERS))


@gluon.jit
def _copy(tile, ptr, stride, rows, FIRST: gl.constexpr, D: gl.constexpr):
    layout: gl.constexpr = row_layout(tile.shape[1])
    row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = FIRST + gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]
    offsets = (row * stride + column).to(gl.uint32)
    async_load(tile, ptr + offsets, (row < rows) & (column < D))


@gluon.jit
def fill(ring, stage, ptr, start, stride, rows, D: gl.constexpr):
    """Start copying `rows` rows of D columns, padded with zeros. Each thread arrives when done."""
    ptr, stride, rows = ptr + start * UNIT, pinned(stride) * UNIT, pinned(rows)
    _copy(ring.main.index(stage), ptr, stride, rows, 0, D)
    if ring.main.shape[2] < D:
        _copy(ring.rest.index(stage), ptr, stride, rows, ring.main.shape[2], D)
    commit_copies(ring.pipeline, stage)
