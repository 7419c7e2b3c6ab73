"""Sparse MLA on sm90 for many heads: 64 of them fill the rows of a warp-group product.

Their float32 output is too large for one warp group's registers. So the first computes the
weights and the left half, the second the right half, and a third gathers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.gluon_helpers import before_specializing, new_barriers, publish, signal
from shared_ops.runtime.triton_helpers import LOG2_E
from shared_ops.sparse_mla.kernels.common import (
    GROUP,
    GROUPS,
    LOWEST_LOGIT,
    UNALIGNED,
    UNSPECIALIZED,
    finish_softmax,
    float16_bits,
    output_rows,
    program_place,
    scale_part,
)
from shared_ops.sparse_mla.kernels.hopper_gather import gather
from shared_ops.sparse_mla.kernels.hopper_output import output_bits
from shared_ops.sparse_mla.kernels.hopper_ring import (
    COPY_LAYOUT,
    ROWS,
    VECTOR_LAYOUT,
    Selection,
    await_half,
    await_queries,
    count_steps,
    new_ring,
    phase_of,
    scan_slots,
    stage_of,
    start_loading_queries,
    tile_of,
)

_HEADS = gl.constexpr(64)
_LAST = gl.constexpr(2)  # the handover's slot after those of the two stages
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_WEIGHTS = gl.constexpr(gl.DotOperandLayout(0, _SUMS.value, 2))


class Handover(NamedTuple):
    """From the first warp group to the second. The weights overwrite the stage's spent rope."""

    factors: Any  # [stages + 1] of [heads]: each stage's decay, then the output's factor
    ready: Any  # a barrier for each


class Target(NamedTuple):
    out: Any
    parts: Any
    token: Any
    first_head: Any
    heads: Any
    token_stride: Any
    head_stride: Any


@gluon.jit
def _logits(queries, q_rope, ring, step, HAS_ROPE: gl.constexpr, FP8: gl.constexpr):
    stage = stage_of(ring, step)
    per_row: gl.constexpr = gl.SliceLayout(0, _LOGITS)
    logits = gl.zeros([_HEADS, ROWS], gl.float32, _LOGITS)
    for group in gl.static_range(GROUPS):
        if group % 2 == 0:
            await_half(ring, step, group // 2)
        keys = tile_of(ring, step, group).permute((1, 0))
        # The shift gives 0. It keeps 32 descriptors from being computed early, and spilled.
        query = queries.index(group + (step >> 30))
        logits = warpgroup_mma(query, keys, logits, use_acc=group > 0, is_async=True)
        if FP8:
            # Horner's rule: in units of the next group's scale, one accumulator serves them all.
            ratios = ring.ratios.index(stage).slice(group, 1).load(_LOGITS)
            logits = warpgroup_mma_wait(0, deps=[logits]) * ratios
    if HAS_ROPE:
        keys = ring.ropes.index(stage).permute((1, 0))
        logits = warpgroup_mma(q_rope, keys, logits, is_async=True)
    biases = ring.biases.index(stage).load(per_row)
    if HAS_ROPE or not FP8:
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
def _accumulate(sums, weights, decay, ring, step, HALF: gl.constexpr, FP8: gl.constexpr):
    """Add one step to this half of the output, and release its stage."""
    stage = stage_of(ring, step)
    left, right = tile_of(ring, step, 2 * HALF), tile_of(ring, step, 2 * HALF + 1)
    first, second = sums[0] * decay[:, None], sums[1] * decay[:, None]
    if FP8 and HALF == 0:
        for_left = _scaled_own_weights(weights, ring, stage, 0)
        first = warpgroup_mma(for_left, left, first, is_async=True)
        for_right = _scaled_own_weights(weights, ring, stage, 1)
        second = warpgroup_mma(for_right, right, second, is_async=True)
        first, second, _, _ = warpgroup_mma_wait(0, deps=[first, second, for_left, for_right])
    elif FP8:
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
    signal(ring.released.index(stage))
    return first, second


@gluon.jit
def _store_half(
    sums, factor, staging, target, HALF: gl.constexpr, FP8: gl.constexpr, D_V: gl.constexpr
):
    """Through the spent query tiles, so that each thread stores 16 bytes at a time."""
    if FP8 and gl.num_programs(1) > 1:
        peak = gl.max(gl.maximum(gl.abs(sums[0]), gl.abs(sums[1])), 1)
        own = target.first_head + gl.arange(0, _HEADS, factor.type.layout)
        factor = scale_part(peak, factor, target.token, own, target.heads, target.parts, HALF)
    for i in gl.static_range(2):
        staging.index(2 * HALF + i).store(
            output_bits(sums[i] * factor[:, None], staging.dtype, FP8)
        )
    barrier()
    head = target.first_head + gl.arange(0, _HEADS, gl.SliceLayout(1, COPY_LAYOUT))[:, None]
    rows = output_rows(
        target.out, target.parts, target.token, head, target.heads,
        target.token_stride, target.head_stride,
    )  # fmt: skip
    for group in gl.static_range(2 * HALF, 2 * HALF + 2):
        dims = group * GROUP + gl.arange(0, GROUP, gl.SliceLayout(0, COPY_LAYOUT))[None, :]
        staged = staging.index(group).load(COPY_LAYOUT)
        gl.store(rows + dims, staged, (head < target.heads) & (dims < D_V))


@gluon.jit
def _lead(
    queries, q_rope, ring, handover, steps, target, scale, attn_sink, max_logits, lse,
    HAS_ROPE: gl.constexpr, FP8: gl.constexpr, D_V: gl.constexpr,
):  # fmt: skip
    per_head: gl.constexpr = gl.SliceLayout(1, _LOGITS)
    top = gl.full([_HEADS], LOWEST_LOGIT, gl.float32, per_head)
    total = gl.zeros([_HEADS], gl.float32, per_head)
    zeros = gl.zeros([_HEADS, GROUP], gl.float32, _SUMS)
    sums = (zeros, zeros)
    await_queries()
    for step in range(steps):
        stage = stage_of(ring, step)
        logits, biases = _logits(queries, q_rope, ring, step, HAS_ROPE, FP8)
        logits = logits * scale + biases[None, :]
        new_top = gl.maximum(top, gl.max(logits, 1))
        decay = gl.exp2(top - new_top)
        weights = gl.exp2(logits - new_top[:, None])
        top, total = new_top, total * decay + gl.sum(weights, 1)
        narrowed = float16_bits(weights, queries.dtype) if FP8 else weights.to(queries.dtype)
        narrowed = gl.convert_layout(narrowed, _WEIGHTS)
        barrier()  # every warp has read the rope
        handover.factors.index(stage).store(decay)
        ring.ropes.index(stage).store(narrowed)
        publish(handover.ready.index(stage))
        decay = gl.convert_layout(decay, gl.SliceLayout(1, _SUMS))
        sums = _accumulate(sums, weights if FP8 else narrowed, decay, ring, step, 0, FP8)

    head = target.first_head + gl.arange(0, _HEADS, per_head)
    factor = finish_softmax(
        top, total, target.token, head, target.heads, attn_sink, max_logits, lse, target.parts
    )
    handover.factors.index(_LAST).store(factor)
    publish(handover.ready.index(_LAST))
    factor = gl.convert_layout(factor, gl.SliceLayout(1, _SUMS))
    _store_half(sums, factor, queries, target, 0, FP8, D_V)


@gluon.jit
def _follow(queries, ring, handover, steps, target, FP8: gl.constexpr, D_V: gl.constexpr):
    per_head: gl.constexpr = gl.SliceLayout(1, _SUMS)
    zeros = gl.zeros([_HEADS, GROUP], gl.float32, _SUMS)
    sums = (zeros, zeros)
    for step in range(steps):
        stage = stage_of(ring, step)
        mbarrier.wait(handover.ready.index(stage), phase_of(ring, step))
        decay = handover.factors.index(stage).load(per_head)
        sums = _accumulate(sums, ring.ropes.index(stage).load(_WEIGHTS), decay, ring, step, 1, FP8)
    mbarrier.wait(handover.ready.index(_LAST), 0)
    _store_half(sums, handover.factors.index(_LAST).load(per_head), queries, target, 1, FP8, D_V)


@gluon.jit(do_not_specialize=UNSPECIALIZED, do_not_specialize_on_alignment=UNALIGNED)
def sparse_mla_wide(
    q, kv, indices, topk_length, attn_sink, out, max_logits, lse, parts,
    sm_scale, heads, topk, split_size, slot_count,
    q_token_stride, q_head_stride, page_stride, row_stride, indices_stride,
    out_token_stride, out_head_stride,
    HAS_ROPE: gl.constexpr, FP8: gl.constexpr, D_V: gl.constexpr, PAGE_SIZE: gl.constexpr,
    FOLLOW_REGISTERS: gl.constexpr, GATHER_REGISTERS: gl.constexpr,
):  # fmt: skip
    token, first_head, start, end = program_place(heads, topk, split_size, topk_length, _HEADS)
    indices += token * indices_stride
    selection = Selection(indices, start, end, kv, slot_count, page_stride, row_stride)
    first_slots = scan_slots(selection, 0)
    queries, q_rope = start_loading_queries(
        q + token * q_token_stride, first_head, heads, q_head_stride, _HEADS, HAS_ROPE
    )
    ring = new_ring(queries.dtype, 6 if FP8 else 8, 2, 4)
    handover = Handover(
        gl.allocate_shared_memory(gl.float32, [_LAST + 1, _HEADS], VECTOR_LAYOUT),
        new_barriers(_LAST + 1, 128 + 1),
    )
    target = Target(out, parts, token, first_head, heads, out_token_stride, out_head_stride)
    steps = count_steps(selection, first_slots)
    scale = sm_scale * LOG2_E
    before_specializing()
    gl.warp_specialize(
        [
            (_lead, (queries, q_rope, ring, handover, steps, target, scale,
                     attn_sink, max_logits, lse, HAS_ROPE, FP8, D_V)),
            (_follow, (queries, ring, handover, steps, target, FP8, D_V)),
            (gather, (ring, selection, steps, HAS_ROPE, PAGE_SIZE, FP8)),
        ],
        [4, 4],
        [FOLLOW_REGISTERS, GATHER_REGISTERS],
    )  # fmt: skip
