"""`scan_chunks` on sm90, for chunks of 64 tokens in bfloat16. chunked.py has the formulas.

A block has two warpgroups. The consumer holds 64 rows of one head's state in registers and keeps
the tensor cores busy. The producer copies each chunk into a pipeline stage. The consumer overwrites
the stage's values with its outputs, which the producer stores before it fills that stage again.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from shared_ops.jet.kernels.chunked import first_chunk, scan_place
from shared_ops.jet.kernels.common import load_sequence
from shared_ops.jet.kernels.hopper_common import (
    SQUARE,
    TILE,
    batch_kernel,
    is_malformed,
    key_columns,
    new_tiles,
    operand,
    tile_rows,
    triangle_rows,
)
from shared_ops.runtime.gluon_compat import async_load
from shared_ops.runtime.gluon_helpers import (
    FLAT_LAYOUT,
    THREADS,
    VECTOR_LAYOUT,
    before_specializing,
)
from shared_ops.runtime.pipeline import (
    acquire,
    commit_copies,
    new_pipeline,
    release,
    stage_of,
    wait_full,
)

_PRODUCER_REGISTERS = gl.constexpr(152)


class Ring(NamedTuple):
    """Buffers indexed by stage. The first three are tuples, with an entry for each key tile."""

    queries: Any
    keys: Any
    writes: Any  # writesᵀ K
    reads: Any
    rows: Any  # the values, then the outputs
    gammas: Any
    pipeline: Any


@gluon.jit
def _copy(tile, base, stride, count):
    pointers, present = tile_rows(
        base, stride, count, tile.shape[1], 8 if tile.shape[1] >= 64 else 4
    )
    async_load(tile, pointers, present, cache_modifier=".cg")


@gluon.jit
def _produce(
    ring, v, scratch, decays, out, length, v_stride, out_stride,
    HEADS: gl.constexpr, WIDTH: gl.constexpr,
):  # fmt: skip
    stride: gl.constexpr = HEADS * WIDTH
    stages: gl.constexpr = ring.rows.shape[0]
    for chunk in range(gl.cdiv(length, TILE) + stages):
        stage, first = acquire(ring.pipeline, chunk), gl.to_tensor(chunk * TILE).to(gl.int64)
        left = length - chunk * TILE
        if left > 0:
            row = scratch + first * stride
            reads, nonzero = triangle_rows(row, stride, left)
            async_load(ring.reads.index(stage), reads, nonzero, cache_modifier=".cg")
            for i in gl.static_range(len(ring.keys)):
                queries, keys, writes = key_columns(i, ring.keys[0].shape[2])
                _copy(ring.queries[i].index(stage), row + queries, stride, left)
                _copy(ring.keys[i].index(stage), row + keys, stride, left)
                _copy(ring.writes[i].index(stage), row + writes, stride, left)
            gammas = ring.gammas.index(stage)
            async_load(gammas, decays + first * HEADS + gl.arange(0, TILE, FLAT_LAYOUT))
        if chunk >= stages:
            behind: gl.constexpr = stages * TILE
            outputs, present = tile_rows(
                out + (first - behind) * out_stride, out_stride, left + behind, TILE, 8
            )
            gl.store(outputs, ring.rows.index(stage).load(outputs.type.layout), present)
        if left > 0:
            _copy(ring.rows.index(stage), v + first * v_stride, v_stride, left)
            commit_copies(ring.pipeline, stage)


@gluon.jit
def _against_state(state, tiles, stage):
    """Start S tilesᵀ."""
    total = gl.zeros([TILE, TILE], gl.float32, SQUARE)
    for i in gl.static_range(len(tiles)):
        tile = tiles[i].index(stage).permute((1, 0))
        total = warpgroup_mma(state[i], tile, total, use_acc=i > 0, is_async=True)
    return total


@gluon.jit
def _finish(tiles):
    """Wait for every product in flight."""
    if len(tiles) == 1:
        finished = (warpgroup_mma_wait(0, deps=tiles),)
    else:
        first, second = warpgroup_mma_wait(0, deps=tiles)
        finished = (first, second)
    return finished


@gluon.jit
def _await_chunk(ring, chunk, length):
    wait_full(ring.pipeline, chunk, chunk * TILE < length)
    fence_async_shared()


@gluon.jit
def _state_tile(state, tiles, INDEX: gl.constexpr, ROW_STRIDE: gl.constexpr, K: gl.constexpr):
    width: gl.constexpr = tiles[INDEX].shape[2]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])
    row = gl.arange(0, TILE, gl.SliceLayout(1, layout)).to(gl.int64)[:, None]
    column = INDEX * TILE + gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
    return state + row * ROW_STRIDE + column, column < K


@gluon.jit
def _consume(ring, state, resumes, length, ROW_STRIDE: gl.constexpr, K: gl.constexpr):
    dtype: gl.constexpr = ring.rows.dtype
    count: gl.constexpr = len(ring.keys)
    tiles = ()
    for i in gl.static_range(count):
        source, wanted = _state_tile(state, ring.keys, i, ROW_STRIDE, K)
        tiles += (gl.load(source, wanted & resumes, 0.0).to(gl.float32),)
    t = gl.arange(0, TILE, gl.SliceLayout(0, SQUARE))
    zeros = gl.zeros([TILE, TILE], gl.float32, SQUARE)
    _await_chunk(ring, 0, length)
    for chunk in range(gl.cdiv(length, TILE)):
        stage = stage_of(ring.pipeline, chunk)
        # Waiting on nothing keeps the compiler from rounding between products, which stalls them.
        rounded = _finish([operand(tile, dtype, zeros) for tile in tiles])
        recalled = _against_state(rounded, ring.keys, stage)
        result = _against_state(rounded, ring.queries, stage)

        # Each stretch of arithmetic below runs while a product is in flight.
        values_tile = ring.rows.index(stage).permute((1, 0))
        values = values_tile.load(SQUARE).to(gl.float32)
        gamma = ring.gammas.index(stage).load(t.type.layout)
        decay = gl.sum(gl.where(t == TILE - 1, gamma, 0.0), 0)
        recalled = warpgroup_mma_wait(count, deps=(recalled,))
        residual = (values - gamma[None, :] * recalled).to(dtype)
        reads = ring.reads.index(stage).permute((1, 0))
        result = warpgroup_mma(operand(residual, dtype, zeros), reads, result, is_async=True)

        decayed = [tile * decay for tile in tiles]
        updated = ()
        for i in gl.static_range(count):
            update, writes = operand(residual, dtype, decayed[i]), ring.writes[i].index(stage)
            updated += (warpgroup_mma(update, writes, decayed[i], is_async=True),)

        result = warpgroup_mma_wait(count, deps=(result,))
        values_tile.store((result * K**-0.5).to(dtype))
        tiles = _finish(updated)
        release(ring.pipeline, stage)
        _await_chunk(ring, chunk + 1, length)
    for i in gl.static_range(count):
        target, real = _state_tile(state, ring.keys, i, ROW_STRIDE, K)
        gl.store(target, tiles[i].to(state.dtype.element_ty), real)


@batch_kernel
def hopper_scan_chunks(
    v, scratch, decays, state, out, cu_seqlens, state_slots, has_state,
    tokens, sequences, slots, num_decodes, v_stride, v_head_stride, out_stride, slot_stride,
    HEAD_STRIDE: gl.constexpr, ROW_STRIDE: gl.constexpr,
    HEADS: gl.constexpr, K: gl.constexpr, BLOCK_K: gl.constexpr, KEY_TILES: gl.constexpr,
    CHUNK: gl.constexpr, WIDTH: gl.constexpr, V: gl.constexpr, BLOCK_V: gl.constexpr,
    STAGES: gl.constexpr,
):  # fmt: skip
    gl.static_assert(CHUNK == TILE and BLOCK_V == TILE and V % TILE == 0)
    sequence, head, first_row = scan_place(num_decodes, HEADS, V, BLOCK_V)
    start, end, slot, resumes = load_sequence(
        cu_seqlens, state_slots, has_state, sequence, sequences, tokens
    )
    malformed = is_malformed(cu_seqlens, sequences, tokens)
    if malformed | (slot < 0) | (slot >= slots) | (end - start < 2):
        return
    dtype: gl.constexpr = scratch.dtype.element_ty
    queries, keys, writes = (), (), ()
    for i in gl.static_range(KEY_TILES):
        queries += (new_tiles(dtype, STAGES, BLOCK_K >> i),)
        keys += (new_tiles(dtype, STAGES, BLOCK_K >> i),)
        writes += (new_tiles(dtype, STAGES, BLOCK_K >> i),)
    ring = Ring(
        queries,
        keys,
        writes,
        new_tiles(dtype, STAGES, TILE),
        new_tiles(dtype, STAGES, TILE),
        gl.allocate_shared_memory(gl.float32, [STAGES, TILE], VECTOR_LAYOUT),
        new_pipeline(STAGES, THREADS, 1),  # each of the producer's threads commits its copies
    )
    token, length = start.to(gl.int64), end - start
    state += slot * slot_stride + head * HEAD_STRIDE + first_row * ROW_STRIDE
    decays += (first_chunk(start, sequence, num_decodes, CHUNK).to(gl.int64) * HEADS + head) * CHUNK
    scratch += (token * HEADS + head) * WIDTH
    v += token * v_stride + head * v_head_stride + first_row
    out += token * out_stride + head * V + first_row
    before_specializing()
    gl.warp_specialize(
        [
            (_consume, (ring, state, resumes, length, ROW_STRIDE, K)),
            (
                _produce,
                (ring, v, scratch, decays, out, length, v_stride, out_stride, HEADS, WIDTH),
            ),
        ],
        [4],
        [_PRODUCER_REGISTERS],
    )
