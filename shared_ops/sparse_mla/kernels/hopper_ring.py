"""The shared memory through which the sm90 kernels' producer feeds their consumers.

A step is 64 gathered rows, as four tiles of 128 latent values and one of rope, in 16 bits. It has
two pipelines, so that the products can start on its first two tiles while the rest arrives.

The ring's size in tiles depends on the shared memory to spare. Eight hold two steps. With six, a
step's last two tiles wait for the step before. With five, two blocks share a multiprocessor: each
holds one step and a spare tile, and releases a step by halves.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from shared_ops.runtime.gluon_compat import async_load
from shared_ops.runtime.gluon_helpers import VECTOR_LAYOUT, fence_and_sync
from shared_ops.runtime.pipeline import new_pipeline, stage_of, wait_full
from shared_ops.sparse_mla.kernels.common import LATENT, ROPE

ROWS = gl.constexpr(64)
TILE_WIDTH = gl.constexpr(128)
TILES = gl.constexpr(LATENT // TILE_WIDTH)  # of a step
PAIRED_RING = gl.constexpr(5)
TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
MATRIX_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread


class Ring(NamedTuple):
    tiles: Any  # 8, 6 or 5 of [ROWS, TILE_WIDTH]
    ropes: Any  # [stages] of [ROWS, ROPE]
    biases: Any  # [stages] of [ROWS]: 0, or −inf for a row to skip; in a union, its choosers
    scales: Any  # [stages] of [TILES, ROWS], for a scaled format
    ratios: Any  # the same: each scale over the next
    first_half: Any  # the pipeline of the vectors and two tiles; only a paired ring releases it
    whole: Any  # the pipeline of the whole step


@gluon.jit
def new_ring(
    dtype: gl.constexpr, SIZE: gl.constexpr, CONSUMERS: gl.constexpr, PRODUCER_WARPS: gl.constexpr
):
    STAGES: gl.constexpr = 1 if SIZE == PAIRED_RING else 2
    FILLS: gl.constexpr = 32 * PRODUCER_WARPS + 1  # each thread's copies, and the plain stores
    return Ring(
        gl.allocate_shared_memory(dtype, [SIZE, ROWS, TILE_WIDTH], TILE_LAYOUT),
        gl.allocate_shared_memory(dtype, [STAGES, ROWS, ROPE], TILE_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], VECTOR_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [STAGES, TILES, ROWS], MATRIX_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [STAGES, TILES, ROWS], MATRIX_LAYOUT),
        new_pipeline(STAGES, FILLS, CONSUMERS if SIZE == PAIRED_RING else 0),
        new_pipeline(STAGES, FILLS, CONSUMERS),
    )


@gluon.jit
def tile_of(ring, step, INDEX: gl.constexpr):
    if ring.tiles.shape[0] == 2 * TILES:
        place = stage_of(ring.whole, step) * TILES + INDEX
    elif ring.tiles.shape[0] == 6:
        place = (2 * step + INDEX // 2) % 3 * 2 + INDEX % 2
    else:
        place = ((gl.cast(step, gl.uint32) * TILES + INDEX) % PAIRED_RING).to(gl.int32)
    return ring.tiles.index(place)


@gluon.jit
def wait_for_tiles(pipeline, step):
    """For the tensor cores, which read shared memory through the asynchronous proxy."""
    wait_full(pipeline, step)
    fence_async_shared()


@gluon.jit
def start_loading_queries(
    queries, token, first_head, heads, BLOCK_H: gl.constexpr, HAS_ROPE: gl.constexpr
):
    """Returns the latent tiles and the rope tile. `wait_for_queries` completes them."""
    dtype: gl.constexpr = queries.q.dtype.element_ty
    tiles = gl.allocate_shared_memory(dtype, [TILES, BLOCK_H, TILE_WIDTH], TILE_LAYOUT)
    rope = gl.allocate_shared_memory(dtype, [BLOCK_H, ROPE], TILE_LAYOUT)
    copy_queries(tiles, rope, queries, token, first_head, heads, HAS_ROPE)
    async_copy.commit_group()
    return tiles, rope


@gluon.jit
def copy_queries(tiles, rope, queries, token, first_head, heads, HAS_ROPE: gl.constexpr):
    head = first_head + gl.arange(0, rope.shape[0], gl.SliceLayout(1, COPY_LAYOUT))[:, None]
    rows = queries.q + token * queries.token_stride + head.to(gl.int64) * queries.head_stride
    for tile in gl.static_range(TILES):
        copy_rows(tiles.index(tile), rows + tile * TILE_WIDTH, head < heads)
    if HAS_ROPE:
        copy_rows(rope, rows + LATENT, head < heads)


@gluon.jit
def wait_for_queries():
    async_copy.wait_group(0)
    fence_and_sync()


@gluon.jit
def copy_rows(tile, rows, valid):
    """Rows that are not valid become zeros."""
    dims = gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout))
    async_load(tile, rows + dims[None, :], valid, cache_modifier=".cg")
