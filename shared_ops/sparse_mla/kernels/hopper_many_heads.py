"""Sparse MLA on sm90 for blocks of 64 heads, which fill the rows of a warpgroup's product.

Their float32 output is too large for one warpgroup's registers, so there are two consumers. The
first runs the online softmax and accumulates the output's left half. It hands each step's weights
to the second, which accumulates the right half. The producer gathers the rows for both.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_wait,
)

from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.gluon_helpers import THREADS, VECTOR_LAYOUT, before_specializing, pinned
from shared_ops.runtime.pipeline import (
    commit,
    commit_copies,
    new_pipeline,
    release,
    release_together,
    stage_of,
    wait_full,
)
from shared_ops.runtime.triton_helpers import LOG2_E
from shared_ops.sparse_mla.kernels.common import job_place
from shared_ops.sparse_mla.kernels.groups import keep_chosen, token_bits
from shared_ops.sparse_mla.kernels.hopper_jobs import (
    HEADS,
    Jobs,
    has_job,
    next_steps,
    place_of,
    produce_jobs,
)
from shared_ops.sparse_mla.kernels.hopper_output import output_bits
from shared_ops.sparse_mla.kernels.hopper_ring import (
    COPY_LAYOUT,
    ROWS,
    TILE_WIDTH,
    TILES,
    copy_queries,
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
    float16_bits,
    output_rows,
    scale_partial,
)

_LAST = gl.constexpr(2)  # the first place of an output's factor, after the two stages' decays
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_WEIGHTS = gl.constexpr(gl.DotOperandLayout(0, _SUMS.value, 2))


class Handover(NamedTuple):
    """From the first consumer to the second. The weights overwrite the stage's spent rope.

    The ring's own pipeline keeps a stage from being written again too early.
    """

    factors: Any  # [4] of [heads]: each stage's decay, then the outputs' factors of two jobs
    steps: Any  # the pipeline of the weights and decays
    last: Any  # that of the outputs' factors


@gluon.jit
def _logits(queries, q_rope, ring, step, HAS_ROPE: gl.constexpr, ROW_SCALES: gl.constexpr):
    stage = stage_of(ring.whole, step)
    per_row: gl.constexpr = gl.SliceLayout(0, _LOGITS)
    logits = gl.zeros([HEADS, ROWS], gl.float32, _LOGITS)
    for tile in gl.static_range(TILES):
        if tile % 2 == 0:
            wait_for_tiles(ring.first_half if tile == 0 else ring.whole, step)
        keys = tile_of(ring, step, tile).permute((1, 0))
        # The shift gives 0. It keeps 32 descriptors from being computed early, and spilled.
        query = queries.index(tile + (step >> 30))
        logits = warpgroup_mma(query, keys, logits, use_acc=tile > 0, is_async=True)
        if ROW_SCALES:
            # Horner's rule: in units of the next tile's scale, one accumulator serves them all.
            ratios = ring.ratios.index(stage).slice(tile, 1).load(_LOGITS)
            logits = warpgroup_mma_wait(0, deps=[logits]) * ratios
    if HAS_ROPE:
        keys = ring.ropes.index(stage).permute((1, 0))
        logits = warpgroup_mma(q_rope, keys, logits, is_async=True)
    biases = ring.biases.index(stage).load(per_row)
    if HAS_ROPE or not ROW_SCALES:
        logits = warpgroup_mma_wait(0, deps=[logits])
    return logits, biases


@gluon.jit
def _scaled_weights(ring, stage, INDEX: gl.constexpr):
    """They wait in float16: two roundings to bfloat16 would exceed the tolerance."""
    bits = ring.ropes.index(stage).load(_WEIGHTS)
    scales = ring.scales.index(stage).slice(INDEX, 1).load(_WEIGHTS)
    return (bits.to(gl.float16, bitcast=True).to(gl.float32) * scales).to(bits.dtype)


@gluon.jit
def _scaled_own_weights(weights, ring, stage, INDEX: gl.constexpr):
    scales = ring.scales.index(stage).slice(INDEX, 1).load(_LOGITS)
    return gl.convert_layout((weights * scales).to(ring.ropes.dtype), _WEIGHTS)


@gluon.jit
def _accumulate(
    sums, weights, decay, ring, step, stop, HALF: gl.constexpr, ROW_SCALES: gl.constexpr
):
    """Add one step to this half of the output, and release its stage unless it is the last."""
    stage = stage_of(ring.whole, step)
    left, right = tile_of(ring, step, 2 * HALF), tile_of(ring, step, 2 * HALF + 1)
    first, second = sums[0] * decay[:, None], sums[1] * decay[:, None]
    if ROW_SCALES and HALF == 0:
        for_left = _scaled_own_weights(weights, ring, stage, 0)
        first = warpgroup_mma(for_left, left, first, is_async=True)
        for_right = _scaled_own_weights(weights, ring, stage, 1)
        second = warpgroup_mma(for_right, right, second, is_async=True)
        first, second, _, _ = warpgroup_mma_wait(0, deps=[first, second, for_left, for_right])
    elif ROW_SCALES:
        # One after the other: two scaled copies of the weights do not fit in the registers.
        weights = _scaled_weights(ring, stage, 2 * HALF)
        first = warpgroup_mma(weights, left, first)
        # The shift gives 0, and makes the compiler load them again.
        weights = _scaled_weights(ring, stage + (step >> 30), 2 * HALF + 1)
        second = warpgroup_mma(weights, right, second)
    else:
        first = warpgroup_mma(weights, left, first, is_async=True)
        second = warpgroup_mma(weights, right, second, is_async=True)
        first, second, _ = warpgroup_mma_wait(0, deps=[first, second, weights])
    release(ring.whole, stage, wanted=step + 1 < stop)
    return first, second


@gluon.jit
def _store_half(
    sums, factor, ring, last_step, results, token, first_head,
    HALF: gl.constexpr, SCALED: gl.constexpr, D_V: gl.constexpr,
):  # fmt: skip
    """Through this half's spent tiles, so that each thread stores 16 bytes at a time."""
    if SCALED and gl.num_programs(1) > 1:
        peak = gl.max(gl.maximum(gl.abs(sums[0]), gl.abs(sums[1])), 1)
        own = first_head + gl.arange(0, HEADS, factor.type.layout)
        factor = scale_partial(results, token, own, peak, factor, HALF)
    for i in gl.static_range(2):
        bits = output_bits(sums[i] * factor[:, None], ring.tiles.dtype, SCALED)
        tile_of(ring, last_step, 2 * HALF + i).store(bits)
    barrier()
    staged = ()
    for i in gl.static_range(2):
        staged += (tile_of(ring, last_step, 2 * HALF + i).load(COPY_LAYOUT),)
    release_together(ring.whole, stage_of(ring.whole, last_step))
    head = first_head + gl.arange(0, HEADS, gl.SliceLayout(1, COPY_LAYOUT))[:, None]
    rows = output_rows(results, token, head)
    for i in gl.static_range(2):
        dims = gl.arange(0, TILE_WIDTH, gl.SliceLayout(0, COPY_LAYOUT))[None, :]
        dims += (2 * HALF + i) * TILE_WIDTH
        gl.store(rows + dims, staged[i], (head < results.heads) & (dims < D_V))


@gluon.jit
def _attend(
    q, q_rope, ring, handover, start, stop, scale, results,
    HAS_ROPE: gl.constexpr, ROW_SCALES: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    per_head: gl.constexpr = gl.SliceLayout(1, _LOGITS)
    bits = token_bits(results, gl.arange(0, HEADS, per_head), GROUP)
    top = gl.full([HEADS], LOWEST_LOGIT, gl.float32, per_head)
    total = gl.zeros([HEADS], gl.float32, per_head)
    zeros = gl.zeros([HEADS, TILE_WIDTH], gl.float32, _SUMS)
    sums = (zeros, zeros)
    for step in range(start, stop):
        stage = stage_of(ring.whole, step)
        logits, biases = _logits(q, q_rope, ring, step, HAS_ROPE, ROW_SCALES)
        if GROUP > 1:
            logits = keep_chosen(logits * scale, biases.to(gl.int32, bitcast=True), bits)
        else:
            logits = logits * scale + biases[None, :]
        new_top = gl.maximum(top, gl.max(logits, 1))
        decay = gl.exp2(top - new_top)
        weights = gl.exp2(logits - new_top[:, None])
        top, total = new_top, total * decay + gl.sum(weights, 1)
        rounded = float16_bits(weights, q.dtype) if ROW_SCALES else weights.to(q.dtype)
        rounded = gl.convert_layout(rounded, _WEIGHTS)
        barrier()  # every warp has read the rope
        handover.factors.index(stage).store(decay)
        ring.ropes.index(stage).store(rounded)
        commit(handover.steps, stage)
        decay = gl.convert_layout(decay, gl.SliceLayout(1, _SUMS))
        own = weights if ROW_SCALES else rounded
        sums = _accumulate(sums, own, decay, ring, step, stop, 0, ROW_SCALES)
    return sums, top, total


@gluon.jit
def _consume_left(
    q, q_rope, ring, handover, jobs, steps, scale, results,
    HAS_ROPE: gl.constexpr, ROW_SCALES: gl.constexpr, SCALED: gl.constexpr, D_V: gl.constexpr,
    GROUP: gl.constexpr,
):  # fmt: skip
    wait_for_queries()
    index, start = 0, 0
    while has_job(jobs, index):
        stop = start + gl.maximum(steps, 1)
        wait_full(jobs.queries, index - 1, index > 0)  # the fence for the first tiles covers them
        sums, top, total = _attend(
            q, q_rope, ring, handover, start, stop, scale, results, HAS_ROPE, ROW_SCALES, GROUP
        )
        token, first_head = place_of(jobs, index)
        head = first_head + gl.arange(0, HEADS, top.type.layout)
        factor = finish_softmax(results, token, head, top, total, steps > 0)
        stage = stage_of(handover.last, index)
        handover.factors.index(_LAST + stage).store(factor)
        commit(handover.last, stage)
        factor = gl.convert_layout(factor, gl.SliceLayout(1, _SUMS))
        _store_half(sums, factor, ring, stop - 1, results, token, first_head, 0, SCALED, D_V)
        index, start, steps = index + 1, stop, next_steps(jobs, index)


@gluon.jit
def _consume_right(
    q, q_rope, queries, ring, handover, jobs, steps, results,
    HAS_ROPE: gl.constexpr, ROW_SCALES: gl.constexpr, SCALED: gl.constexpr, D_V: gl.constexpr,
):  # fmt: skip
    """It has time to spare, so it also loads the next job's queries."""
    per_head: gl.constexpr = gl.SliceLayout(1, _SUMS)
    zeros = gl.zeros([HEADS, TILE_WIDTH], gl.float32, _SUMS)
    index, start = 0, 0
    while has_job(jobs, index):
        stop = start + gl.maximum(steps, 1)
        sums = (zeros, zeros)
        for step in range(start, stop):
            stage = wait_full(handover.steps, step)
            if step + 1 == stop and has_job(jobs, index + 1):  # the last logits are done
                following, its_head = place_of(jobs, pinned(index + 1))
                copy_queries(q, q_rope, queries, following, its_head, results.heads, HAS_ROPE)
                commit_copies(jobs.queries, 0)
            decay = handover.factors.index(stage).load(per_head)
            weights = ring.ropes.index(stage).load(_WEIGHTS)
            sums = _accumulate(sums, weights, decay, ring, step, stop, 1, ROW_SCALES)
        factor = handover.factors.index(_LAST + wait_full(handover.last, index)).load(per_head)
        token, first_head = place_of(jobs, index)
        _store_half(sums, factor, ring, stop - 1, results, token, first_head, 1, SCALED, D_V)
        index, start, steps = index + 1, stop, next_steps(jobs, index)


@gluon.jit(do_not_specialize=["job_count", "split_size"])
def sparse_mla_many_heads(
    job_count, queries, cache, results, sm_scale, split_size, extra,
    HAS_EXTRA: gl.constexpr, HAS_ROPE: gl.constexpr, SCALED: gl.constexpr, D_V: gl.constexpr,
    GATHER: gl.constexpr, ROW_SCALES: gl.constexpr, RING: gl.constexpr,
    RIGHT_REGISTERS: gl.constexpr, PRODUCER_REGISTERS: gl.constexpr, PERSISTENT: gl.constexpr,
    GROUP: gl.constexpr, SKIP: gl.constexpr,
):  # fmt: skip
    token, first_head = job_place(gl.program_id(0), results.heads, HEADS)
    gl.static_assert(SKIP is None or not PERSISTENT)
    if SKIP is not None and SKIP(cache, results, token, HEADS):
        return
    columns = columns_of((cache, extra), token, split_size, HAS_EXTRA)
    scanned = start_scanning(columns)
    q, q_rope = start_loading_queries(queries, token, first_head, results.heads, HEADS, HAS_ROPE)
    ring = new_ring(q.dtype, RING, 2, 4)
    handover = Handover(
        gl.allocate_shared_memory(gl.float32, [_LAST + 2, HEADS], VECTOR_LAYOUT),
        new_pipeline(2, THREADS + 1, 0),
        new_pipeline(2, THREADS + 1, 0),
    )
    jobs = Jobs(
        job_count if PERSISTENT else None,
        results.heads,
        gl.allocate_shared_memory(gl.int32, [1], VECTOR_LAYOUT),
        new_pipeline(1, THREADS + 1, 2),
        new_pipeline(1, THREADS, 0),
    )
    selection = select((cache, extra), columns, scanned, 0)
    steps, scale = selection.stop, sm_scale * LOG2_E
    before_specializing()
    gl.warp_specialize(
        [
            (_consume_left, (q, q_rope, ring, handover, jobs, steps, scale, results,
                             HAS_ROPE, ROW_SCALES, SCALED, D_V, GROUP)),
            (_consume_right, (q, q_rope, queries, ring, handover, jobs, steps, results,
                              HAS_ROPE, ROW_SCALES, SCALED, D_V)),
            (produce_jobs, (ring, (cache, extra), selection, jobs, split_size,
                            GATHER, HAS_ROPE, ROW_SCALES)),
        ],
        [4, 4],
        [RIGHT_REGISTERS, PRODUCER_REGISTERS],
    )  # fmt: skip
