"""The shared memory through which sm90's gathering warps feed its computing warps.

A step is 64 rows, as four tiles of 128 latent values and one of rope, in 16 bits. The ring holds
two steps. Where memory is short it has six tiles, and a step's last two wait for the step before.
Where two blocks share a multiprocessor each holds one step and one tile, and releases a step by
halves.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)

from shared_ops.runtime.gluon_compat import async_load, barrier
from shared_ops.runtime.gluon_helpers import new_barriers, signal
from shared_ops.sparse_mla.kernels.common import GROUP, GROUPS, LATENT, ROPE, is_valid, load_slots

ROWS = gl.constexpr(64)
PAIRED_TILES = gl.constexpr(5)  # where two blocks share a multiprocessor
TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
VECTOR_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
MATRIX_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread
_FLAT_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_SCAN = gl.constexpr(2048)
_FROM_FIRST_LANE = gl.constexpr("shfl.sync.idx.b32 $0, $1, 0, 31, -1;")


class Ring(NamedTuple):
    tiles: Any  # 8, 6 or 5 of [ROWS, GROUP]
    ropes: Any  # [stages] of [ROWS, ROPE]
    biases: Any  # [stages] of [ROWS]: 0, or −inf for a row to skip
    scales: Any  # [stages] of [GROUPS, ROWS], for fp8
    ratios: Any  # the same: each scale over the next
    filled: Any  # [stages × 2] barriers: the vectors and two tiles, then everything
    released: Any  # a barrier for each of two stages, or for one stage and its first half


class Selection(NamedTuple):
    """One program's slots, and the cache that they name."""

    indices: Any
    start: Any
    end: Any
    kv: Any
    slot_count: Any
    page_stride: Any
    row_stride: Any


@gluon.jit
def new_ring(
    dtype: gl.constexpr, TILES: gl.constexpr, CONSUMERS: gl.constexpr, GATHER_WARPS: gl.constexpr
):
    STAGES: gl.constexpr = 1 if TILES == PAIRED_TILES else 2
    return Ring(
        gl.allocate_shared_memory(dtype, [TILES, ROWS, GROUP], TILE_LAYOUT),
        gl.allocate_shared_memory(dtype, [STAGES, ROWS, ROPE], TILE_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], VECTOR_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [STAGES, GROUPS, ROWS], MATRIX_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [STAGES, GROUPS, ROWS], MATRIX_LAYOUT),
        new_barriers(STAGES * 2, 32 * GATHER_WARPS + 1),  # each thread, and one signal
        new_barriers(2, CONSUMERS),
    )


@gluon.jit
def stage_of(ring, step):
    return step % ring.biases.shape[0]


@gluon.jit
def phase_of(ring, step):
    return step // ring.biases.shape[0] & 1


@gluon.jit
def tile_of(ring, step, INDEX: gl.constexpr):
    if ring.tiles.shape[0] == 8:
        place = stage_of(ring, step) * GROUPS + INDEX
    elif ring.tiles.shape[0] == 6:
        place = (2 * step + INDEX // 2) % 3 * 2 + INDEX % 2
    else:
        place = ((gl.cast(step, gl.uint32) * GROUPS + INDEX) % PAIRED_TILES).to(gl.int32)
    return ring.tiles.index(place)


@gluon.jit
def filled_barrier(ring, step, HALF: gl.constexpr):
    return ring.filled.index(stage_of(ring, step) * 2 + HALF)


@gluon.jit
def await_half(ring, step, HALF: gl.constexpr):
    mbarrier.wait(filled_barrier(ring, step, HALF), phase_of(ring, step))
    fence_async_shared()


@gluon.jit
def await_release(ring, step):
    """The steps before the first count as released."""
    step += 2 * ring.biases.shape[0]
    mbarrier.wait(ring.released.index(stage_of(ring, step)), phase_of(ring, step))


@gluon.jit
def release_first_half(ring):
    signal(ring.released.index(1))


@gluon.jit
def await_first_half_released(ring, step):
    mbarrier.wait(ring.released.index(1), step & 1)


@gluon.jit
def start_loading_queries(
    q, first_head, heads, head_stride, BLOCK_H: gl.constexpr, HAS_ROPE: gl.constexpr
):
    """Returns the latent tiles and the rope tile. `await_queries` completes them."""
    dtype: gl.constexpr = q.dtype.element_ty
    tiles = gl.allocate_shared_memory(dtype, [GROUPS, BLOCK_H, GROUP], TILE_LAYOUT)
    rope = gl.allocate_shared_memory(dtype, [BLOCK_H, ROPE], TILE_LAYOUT)
    head = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(1, COPY_LAYOUT))[:, None]
    rows = q + head.to(gl.int64) * head_stride
    for group in gl.static_range(GROUPS):
        copy_rows(tiles.index(group), rows + group * GROUP, head < heads)
    if HAS_ROPE:
        copy_rows(rope, rows + LATENT, head < heads)
    async_copy.commit_group()
    return tiles, rope


@gluon.jit
def await_queries():
    async_copy.wait_group(0)
    fence_async_shared()
    barrier()


@gluon.jit
def scan_slots(selection, first):
    columns = selection.start + first + gl.arange(0, _SCAN, _FLAT_LAYOUT)
    return load_slots(selection.indices, columns, selection.end)


@gluon.jit
def count_steps(selection, first_slots):
    """The steps up to the last valid column. Short requests end in a long run of −1.

    `first_slots` is `scan_slots(selection, 0)`, asked for early so that it has arrived.
    """
    counts = 1 + gl.arange(0, _SCAN, _FLAT_LAYOUT)
    last = gl.where(is_valid(first_slots, selection.slot_count), counts, 0)
    for first in range(_SCAN, selection.end - selection.start, _SCAN):
        valid = is_valid(scan_slots(selection, first), selection.slot_count)
        last = gl.where(valid, first + counts, last)
    steps = (gl.max(last, 0) + ROWS - 1) // ROWS
    # Unless ptxas sees that a warp agrees on it, the loops lose their uniform registers.
    return gl.inline_asm_elementwise(_FROM_FIRST_LANE, "=r,r", [steps], gl.int32, True, 1)


@gluon.jit
def copy_rows(tile, rows, valid):
    """Rows that are not valid become zeros."""
    dims = gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout))
    async_load(tile, rows + dims[None, :], valid, cache_modifier=".cg")
