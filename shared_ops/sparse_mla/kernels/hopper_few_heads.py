"""Sparse MLA on sm90 for up to 32 heads.

A warpgroup's product has 64 rows, which so few heads would leave mostly empty. So both products are
transposed: the gathered cache rows run along their rows, and the heads along their columns. One
consumer warpgroup runs the online softmax, while the producer gathers the next step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.gluon_helpers import before_specializing, fence_and_sync
from shared_ops.runtime.pipeline import release, stage_of
from shared_ops.runtime.triton_helpers import LOG2_E
from shared_ops.sparse_mla.kernels.common import job_place
from shared_ops.sparse_mla.kernels.hopper_gather import produce
from shared_ops.sparse_mla.kernels.hopper_output import output_bits
from shared_ops.sparse_mla.kernels.hopper_ring import (
    MATRIX_LAYOUT,
    PAIRED_RING,
    ROWS,
    TILE_LAYOUT,
    TILE_WIDTH,
    TILES,
    new_ring,
    start_loading_queries,
    tile_of,
    wait_for_queries,
    wait_for_tiles,
)
from shared_ops.sparse_mla.kernels.hopper_selection import columns_of, select, start_scanning
from shared_ops.sparse_mla.kernels.results import (
    LOWEST_LOGIT,
    finish_softmax,
    output_rows,
    scale_partial,
)

_WARPS = gl.constexpr(4)
_STORE_LAYOUT = gl.constexpr(gl.BlockedLayout([8, 1], [16, 2], [1, 4], [0, 1]))


@gluon.jit
def _logits(queries, q_rope, ring, step, zeros, HAS_ROPE: gl.constexpr, ROW_SCALES: gl.constexpr):
    """[ROWS, heads], the rows' biases, and each tile's scales if there are any."""
    stage = stage_of(ring.whole, step)
    # With 32 heads the products are the bottleneck, and a second wait costs 4% more than it hides.
    BY_HALVES: gl.constexpr = ROW_SCALES or zeros.shape[1] <= 16
    PAIRED: gl.constexpr = ring.tiles.shape[0] == PAIRED_RING
    logits, products, scales = zeros, (), ()
    for tile in gl.static_range(TILES):
        if tile == 0 or (tile == 2 and BY_HALVES):
            wait_for_tiles(ring.first_half if BY_HALVES and tile == 0 else ring.whole, step)
        keys = tile_of(ring, step, tile)
        # The shift gives 0. It keeps descriptors from being computed early, and spilled.
        query = queries.index(tile + (step >> 30) if PAIRED else tile).permute((1, 0))
        if ROW_SCALES:
            products += (warpgroup_mma(keys, query, zeros, use_acc=False, is_async=True),)
        else:
            logits = warpgroup_mma(keys, query, logits, use_acc=tile > 0, is_async=True)
    if HAS_ROPE:
        keys, query = ring.ropes.index(stage), q_rope.permute((1, 0))
        logits = warpgroup_mma(keys, query, logits, use_acc=not ROW_SCALES, is_async=True)
    if ROW_SCALES:
        for tile in gl.static_range(TILES):
            vector = ring.scales.index(stage).slice(tile, 1).permute((1, 0))
            scales += (vector.load(zeros.type.layout),)
    biases = ring.biases.index(stage).load(gl.SliceLayout(1, zeros.type.layout))[:, None]
    products = warpgroup_mma_wait(0, deps=(logits,) + products)  # noqa: RUF005
    if ROW_SCALES:
        logits = products[0]
        for tile in gl.static_range(TILES):
            logits += products[tile + 1] * scales[tile]
    else:
        logits = products
    return logits, biases, scales


@gluon.jit
def _raise_top(top, logits, maxima):
    """A maximum over the rows with one barrier, where `gl.max` takes two."""
    maxima.store(gl.max(logits.reshape([_WARPS, ROWS // _WARPS, top.shape[1]]), 1))
    barrier()
    for warp in gl.static_range(_WARPS):
        top = gl.maximum(top, maxima.slice(warp, 1).load(top.type.layout))
    return top


@gluon.jit
def _attend(queries, q_rope, ring, steps, scale, HAS_ROPE: gl.constexpr, ROW_SCALES: gl.constexpr):
    heads: gl.constexpr = q_rope.shape[0]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, heads, 16])
    if ROW_SCALES:
        scaled_weights = gl.allocate_shared_memory(queries.dtype, [TILES, heads, ROWS], TILE_LAYOUT)
    maxima = gl.allocate_shared_memory(gl.float32, [_WARPS, heads], MATRIX_LAYOUT)
    top = gl.full([1, heads], LOWEST_LOGIT, gl.float32, layout)
    zeros = gl.zeros([ROWS, heads], gl.float32, layout)
    totals = zeros  # summing over rows crosses warps, so it waits until the end
    empty = gl.zeros([TILE_WIDTH, heads], gl.float32, layout)
    sums = (empty, empty, empty, empty)
    wait_for_queries()
    for step in range(steps):
        stage = stage_of(ring.whole, step)
        logits, biases, scales = _logits(queries, q_rope, ring, step, zeros, HAS_ROPE, ROW_SCALES)
        logits = logits * scale + biases
        new_top = _raise_top(top, logits, maxima)
        decay, weights = gl.exp2(top - new_top), gl.exp2(logits - new_top)
        top, totals = new_top, totals * decay + weights
        if ROW_SCALES:
            for tile in gl.static_range(TILES):
                operand = scaled_weights.index(tile).permute((1, 0))
                operand.store((weights * scales[tile]).to(queries.dtype))
        else:
            # The rope is spent: the maximum above waited for every warp.
            operand = ring.ropes.index(stage).slice(0, heads).permute((1, 0))
            operand.store(weights.to(queries.dtype))
        sums = (sums[0] * decay, sums[1] * decay, sums[2] * decay, sums[3] * decay)
        fence_and_sync()
        pending = ()
        for tile in gl.static_range(TILES):
            values = tile_of(ring, step, tile).permute((1, 0))
            if ROW_SCALES:
                operand = scaled_weights.index(tile).permute((1, 0))
            pending += (warpgroup_mma(values, operand, sums[tile], is_async=True),)
        if ring.tiles.shape[0] == PAIRED_RING:
            early = warpgroup_mma_wait(2, deps=pending[:2])
            release(ring.first_half, stage)
            pending = (early[0], early[1], pending[2], pending[3])
        done = warpgroup_mma_wait(0, deps=pending)
        sums = (done[0], done[1], done[2], done[3])
        release(ring.whole, stage)
    return sums[0], sums[1], sums[2], sums[3], gl.max(top, 0), gl.sum(totals, 0)


@gluon.jit(do_not_specialize=["split_size"])
def sparse_mla_few_heads(
    queries, cache, results, sm_scale, split_size, extra,
    HAS_EXTRA: gl.constexpr, HAS_ROPE: gl.constexpr, SCALED: gl.constexpr, D_V: gl.constexpr,
    GATHER: gl.constexpr, ROW_SCALES: gl.constexpr, BLOCK_H: gl.constexpr, RING: gl.constexpr,
    PRODUCER_WARPS: gl.constexpr, PRODUCER_REGISTERS: gl.constexpr, SKIP: gl.constexpr,
):  # fmt: skip
    token, first_head = job_place(gl.program_id(0), results.heads, BLOCK_H)
    if SKIP is not None and SKIP(cache, results, token, BLOCK_H):
        return
    columns = columns_of((cache, extra), token, split_size, HAS_EXTRA)
    scanned = start_scanning(columns)
    q, q_rope = start_loading_queries(queries, token, first_head, results.heads, BLOCK_H, HAS_ROPE)
    ring = new_ring(q.dtype, RING, 1, PRODUCER_WARPS)
    selection = select((cache, extra), columns, scanned, 0)
    steps = selection.stop
    before_specializing()
    sums = gl.warp_specialize(
        [
            (_attend, (q, q_rope, ring, steps, sm_scale * LOG2_E, HAS_ROPE, ROW_SCALES)),
            (produce, (ring, (cache, extra), selection, GATHER, HAS_ROPE)),
        ],
        [PRODUCER_WARPS],
        [PRODUCER_REGISTERS],
    )

    top, total = sums[TILES], sums[TILES + 1]
    head = first_head + gl.arange(0, BLOCK_H, top.type.layout)
    factor = finish_softmax(results, token, head, top, total, steps > 0)
    if SCALED and gl.num_programs(1) > 1:
        peaks = gl.abs(sums[0])
        for tile in gl.static_range(1, TILES):
            peaks = gl.maximum(peaks, gl.abs(sums[tile]))
        peak = gl.max(peaks, 0)
        scale_partial(results, token, head, peak, factor, 0)  # one peak serves both halves
        factor = scale_partial(results, token, head, peak, factor, 1)
    column = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(0, _STORE_LAYOUT))[None, :]
    rows = output_rows(results, token, column)
    for tile in gl.static_range(TILES):
        dims = gl.arange(0, TILE_WIDTH, gl.SliceLayout(1, _STORE_LAYOUT))[:, None]
        dims += tile * TILE_WIDTH
        result = output_bits(sums[tile] * factor[None, :], q.dtype, SCALED)
        mask = (column < results.heads) & (dims < D_V)
        gl.store(rows + dims, gl.convert_layout(result, _STORE_LAYOUT), mask)
