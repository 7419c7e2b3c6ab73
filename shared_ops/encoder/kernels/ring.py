"""A ring of shared-memory tiles that one warpgroup fills and others drain, in Gluon.

A ring is (main columns, remaining columns, "full" barriers, "empty" barriers). Both sides count
the tiles that they have passed; that ticket names a tile's slot and the barriers' phase.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
)

from shared_ops.runtime.gluon_compat import async_load, barrier

WARPGROUP_THREADS = gl.constexpr(128)


@gluon.constexpr_function
def row_layout(width):
    """16 bytes a thread, for one warpgroup."""
    across = min(width // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])


@gluon.constexpr_function
def _swizzled(width):
    return gl.NVMMASharedLayout(min(2 * width, 128), 16, rank=2)


@gluon.jit
def allocate(
    dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr,
    MAIN: gl.constexpr, REST: gl.constexpr, FILLS: gl.constexpr, READERS: gl.constexpr,
):  # fmt: skip
    """A slot is full after FILLS arrivals, and empty again after READERS."""
    main = gl.allocate_shared_memory(dtype, [SLOTS, ROWS, MAIN], _swizzled(MAIN))
    if REST:
        rest = gl.allocate_shared_memory(dtype, [SLOTS, ROWS, REST], _swizzled(REST))
    else:
        rest = main
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), FILLS)
        mbarrier.init(empty.index(slot), READERS)
    return main, rest, full, empty


@gluon.jit
def _turn(ring, ticket):
    slots: gl.constexpr = ring[0].shape[0]
    ticket = ticket.to(gl.uint32)
    return (ticket % slots).to(gl.int32), (ticket // slots & 1).to(gl.int32)


@gluon.jit
def _unknown(x):
    """Keeps the compiler from computing addresses ahead of the loop, and then spilling them."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def _copy(tile, ptr, stride, rows, FIRST: gl.constexpr, D: gl.constexpr):
    layout: gl.constexpr = row_layout(tile.shape[1])
    row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = FIRST + gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]
    offsets = (row * stride + column).to(gl.uint32)
    async_load(tile, ptr + offsets, (row < rows) & (column < D))


@gluon.jit
def fill(ring, ticket, ptr, stride, rows, D: gl.constexpr):
    """Start copying `rows` rows of D columns, padded with zeros. Each thread arrives when done."""
    main, rest, full, empty = ring
    slot, phase = _turn(ring, ticket)
    mbarrier.wait(empty.index(slot), phase ^ 1)
    stride, rows = _unknown(stride) * 8, _unknown(rows)
    _copy(main.index(slot), ptr, stride, rows, 0, D)
    if main.shape[2] < D:
        _copy(rest.index(slot), ptr, stride, rows, main.shape[2], D)
    async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
    return slot


@gluon.jit
def take(ring, ticket):
    """Wait for a tile. Returns its slot."""
    slot, phase = _turn(ring, ticket)
    mbarrier.wait(ring[2].index(slot), phase)
    return slot


@gluon.jit
def release(ring, slot):
    barrier()  # one thread arrives for the whole warpgroup
    mbarrier.arrive(ring[3].index(slot))


@gluon.jit
def skip(ring, ticket):
    slot, phase = _turn(ring, ticket)
    mbarrier.wait(ring[3].index(slot), phase ^ 1)
    async_copy.mbarrier_arrive(ring[2].index(slot), increment_count=False)
