"""A ring of shared-memory tiles that one warpgroup fills and others drain, in Gluon.

Both sides count the tiles that they have passed. That ticket names a tile's slot, and the phase of
its barriers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from shared_ops.runtime.gluon_compat import async_load
from shared_ops.runtime.gluon_helpers import arrive_each, new_barriers

THREADS = gl.constexpr(128)  # in a warpgroup
UNIT = gl.constexpr(8)  # strides count 16 bytes


class Ring(NamedTuple):
    main: Any  # [slots, rows, MAIN]
    rest: Any  # [slots, rows, REST]; `main` again for a head that needs no more
    full: Any
    empty: Any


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
    rest = gl.allocate_shared_memory(dtype, [SLOTS, ROWS, REST], _swizzled(REST)) if REST else main
    return Ring(main, rest, new_barriers(SLOTS, FILLS), new_barriers(SLOTS, READERS))


@gluon.jit
def _slot_and_phase(ring, ticket):
    slots: gl.constexpr = ring.main.shape[0]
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
def claim(ring, ticket):
    """Wait until the ticket's slot is empty. Returns that slot."""
    slot, phase = _slot_and_phase(ring, ticket)
    mbarrier.wait(ring.empty.index(slot), phase ^ 1)
    return slot


@gluon.jit
def fill(ring, slot, ptr, start, stride, rows, D: gl.constexpr):
    """Start copying `rows` rows of D columns, padded with zeros. Each thread arrives when done."""
    ptr, stride, rows = ptr + start * UNIT, _unknown(stride) * UNIT, _unknown(rows)
    _copy(ring.main.index(slot), ptr, stride, rows, 0, D)
    if ring.main.shape[2] < D:
        _copy(ring.rest.index(slot), ptr, stride, rows, ring.main.shape[2], D)
    arrive_each(ring.full.index(slot))


@gluon.jit
def take(ring, ticket):
    """Wait for a tile. Returns its slot."""
    slot, phase = _slot_and_phase(ring, ticket)
    mbarrier.wait(ring.full.index(slot), phase)
    return slot
