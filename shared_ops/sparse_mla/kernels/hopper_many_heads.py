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
from shared_ops.runtime.gluon_helpers import before_specializing
from shared_ops.runtime.pipeline import commit, new_pipeline, release, stage_of, wait_full
from shared_ops.runtime.triton_helpers import LOG2_E
from shared_ops.sparse_mla.kernels.common import program_place
from shared_ops.sparse_mla.kernels.hopper_gather import produce
from shared_ops.sparse_mla.kernels.hopper_output import output_bits
from shared_ops.sparse_mla.kernels.hopper_ring import (
    COPY_LAYOUT,
    ROWS,
    TILE_WIDTH,
    TILES,
    VECTOR_LAYOUT,
    count_steps,
    new_ring,
    scan_slots,
    start_loading_queries,
    tile_of,
    wait_for_queries,
    wait_for_tiles,
)
from shared_ops.sparse_mla.kernels.results import (
    LOWEST_LOGIT,
    finish_softmax,
    float16_bits,
    output_rows,
    scale_partial,
)

_HEADS = gl.constexpr(64)
_LAST = gl.constexpr(2)  # the place of the output's factor, after the two stages' decays
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_WEIGHTS = gl.constexpr(gl.DotOperandLayout(0, _SUMS.value, 2))


class Handover(NamedTuple):
    """From the first consumer to the second. The weights overwrite the stage's spent rope.

    The ring's own pipeline keeps a stage from being written again too early.
    """

    factors: Any  # [stages + 1] of [heads]: each stage's decay, then the output's factor
    steps: Any  # the pipeline of the weights and decays
    last: Any  # that of the output's factor


@gluon.jit
def _logits(queries, q_rope, ring, step, HAS_ROPE: gl.constexpr, SCALED: gl.constexpr):
    stage = stage_of(ring.whole, step)
    per_row: gl.constexpr = gl.SliceLayout(0, _LOGITS)
    logits = gl.zeros([_HEADS, ROWS], gl.float32, _LOGITS)
    for tile in gl.static_range(TILES):
        if tile % 2 == 0:
            wait_for_tiles(ring.first_half if tile == 0 else ring.whole, step)
        keys = tile_of(ring, step, tile).permute((1, 0))
        # The shift gives 0. It keeps 32 descriptors from being computed early, and spilled.
        query = queries.index(tile + (step >> 30))
        logits = warpgroup_mma(query, keys, logits, use_acc=tile > 0, is_async=True)
        if SCALED:
            # Horner's rule: in units of the next tile's scale, one accumulator serves them all.
            ratios = ring.ratios.index(stage).slice(tile, 1).load(_LOGITS)
            logits = warpgroup_mma_wait(0, deps=[logits]) * ratios
    if HAS_ROPE:
        keys = ring.ropes.index(stage).permute((1, 0))
        logits = warpgroup_mma(q_rope, keys, logits, is_async=True)
    biases = ring.biases.index(stage).load(per_row)
    if HAS_ROPE or not SCALED:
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
def _accumulate(sums, weights, decay, ring, step, HALF: gl.constexpr, SCALED: gl.constexpr):
    """Add one step to this half of the output, and release its stage."""
    stage = stage_of(ring.whole, step)
    left, right = tile_of(ring, step, 2 * HALF), tile_of(ring, step, 2 * HALF + 1)
    first, second = sums[0] * decay[:, None], sums[1] * decay[:, None]
    if SCALED and HALF == 0:
        for_left = _scaled_own_weights(weights, ring, stage, 0)
        first = warpgroup_mma(for_left, left, first, is_async=True)
        for_right = _scaled_own_weights(weights, ring, stage, 1)
        second = warpgroup_mma(for_right, right, second, is_async=True)
        first, second, _, _ = warpgroup_mma_wait(0, deps=[first, second, for_left, for_right])
    elif SCALED:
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
    release(ring.whole, stage)
    return first, second


@gluon.jit
def _store_half(
    sums, factor, staging, results, token, first_head,
    HALF: gl.constexpr, SCALED: gl.constexpr, D_V: gl.constexpr,
):  # fmt: skip
    """Through the spent query tiles, so that each thread stores 16 bytes at a time."""
    if SCALED and gl.num_programs(1) > 1:
        peak = gl.max(gl.maximum(gl.abs(sums[0]), gl.abs(sums[1])), 1)
        own = first_head + gl.arange(0, _HEADS, factor.type.layout)
        factor = scale_partial(results, token, own, peak, factor, HALF)
    for i in gl.static_range(2):
        staging.index(2 * HALF + i).store(
            output_bits(sums[i] * factor[:, None], staging.dtype, SCALED)
        )
    barrier()
    head = first_head + gl.arange(0, _HEADS, gl.SliceLayout(1, COPY_LAYOUT))[:, None]
    rows = output_rows(results, token, head)
    for tile in gl.static_range(2 * HALF, 2 * HALF + 2):
        dims = tile * TILE_WIDTH + gl.arange(0, TILE_WIDTH, gl.SliceLayout(0, COPY_LAYOUT))[None, :]
        staged = staging.index(tile).load(COPY_LAYOUT)
        gl.store(rows + dims, staged, (head < results.heads) & (dims < D_V))


@gluon.jit
def _consume_left(
    queries, q_rope, ring, handover, steps, scale, results, token, first_head,
    HAS_ROPE: gl.constexpr, SCALED: gl.constexpr, D_V: gl.constexpr,
):  # fmt: skip
    per_head: gl.constexpr = gl.SliceLayout(1, _LOGITS)
    top = gl.full([_HEADS], LOWEST_LOGIT, gl.float32, per_head)
    total = gl.zeros([_HEADS], gl.float32, per_head)
    zeros = gl.zeros([_HEADS, TILE_WIDTH], gl.float32, _SUMS)
    sums = (zeros, zeros)
    wait_for_queries()
    for step in range(steps):
        stage = stage_of(ring.whole, step)
        logits, biases = _logits(queries, q_rope, ring, step, HAS_ROPE, SCALED)
        logits = logits * scale + biases[None, :]
        new_top = gl.maximum(top, gl.max(logits, 1))
        decay = gl.exp2(top - new_top)
        weights = gl.exp2(logits - new_top[:, None])
        top, total = new_top, total * decay + gl.sum(weights, 1)
        rounded = float16_bits(weights, queries.dtype) if SCALED else weights.to(queries.dtype)
        rounded = gl.convert_layout(rounded, _WEIGHTS)
        barrier()  # every warp has read the rope
        handover.factors.index(stage).store(decay)
        ring.ropes.index(stage).store(rounded)
        commit(handover.steps, stage)
        decay = gl.convert_layout(decay, gl.SliceLayout(1, _SUMS))
        sums = _accumulate(sums, weights if SCALED else rounded, decay, ring, step, 0, SCALED)

    head = first_head + gl.arange(0, _HEADS, per_head)
    factor = finish_softmax(results, token, head, top, total, steps > 0)
    handover.factors.index(_LAST).store(factor)
    commit(handover.last, 0)
    factor = gl.convert_layout(factor, gl.SliceLayout(1, _SUMS))
    _store_half(sums, factor, queries, results, token, first_head, 0, SCALED, D_V)


@gluon.jit
def _consume_right(
    queries, ring, handover, steps, results, token, first_head,
    SCALED: gl.constexpr, D_V: gl.constexpr,
):  # fmt: skip
    per_head: gl.constexpr = gl.SliceLayout(1, _SUMS)
    zeros = gl.zeros([_HEADS, TILE_WIDTH], gl.float32, _SUMS)
    sums = (zeros, zeros)
    for step in range(steps):
        stage = wait_full(handover.steps, step)
        decay = handover.factors.index(stage).load(per_head)
        weights = ring.ropes.index(stage).load(_WEIGHTS)
        sums = _accumulate(sums, weights, decay, ring, step, 1, SCALED)
    wait_full(handover.last, 0)
    factor = handover.factors.index(_LAST).load(per_head)
    _store_half(sums, factor, queries, results, token, first_head, 1, SCALED, D_V)


@gluon.jit(do_not_specialize=["split_size"])
def sparse_mla_many_heads(
    queries, cache, results, sm_scale, split_size,
    HAS_ROPE: gl.constexpr, SCALED: gl.constexpr, D_V: gl.constexpr, GATHER: gl.constexpr,
    RIGHT_REGISTERS: gl.constexpr, PRODUCER_REGISTERS: gl.constexpr,
):  # fmt: skip
    token, first_head, columns = program_place(cache, results.heads, split_size, _HEADS)
    first_slots = scan_slots(columns, 0)
    q, q_rope = start_loading_queries(queries, token, first_head, results.heads, _HEADS, HAS_ROPE)
    ring = new_ring(q.dtype, 6 if SCALED else 8, 2, 4)
    handover = Handover(
        gl.allocate_shared_memory(gl.float32, [_LAST + 1, _HEADS], VECTOR_LAYOUT),
        new_pipeline(2, 128 + 1, 0),
        new_pipeline(1, 128 + 1, 0),
    )
    steps = count_steps(cache, columns, first_slots)
    scale = sm_scale * LOG2_E
    before_specializing()
    gl.warp_specialize(
        [
            (_consume_left, (q, q_rope, ring, handover, steps, scale, results, token, first_head,
                             HAS_ROPE, SCALED, D_V)),
            (_consume_right, (q, ring, handover, steps, results, token, first_head, SCALED, D_V)),
            (produce, (ring, cache, columns, steps, GATHER, HAS_ROPE, SCALED)),
        ],
        [4, 4],
        [RIGHT_REGISTERS, PRODUCER_REGISTERS],
    )  # fmt: skip
