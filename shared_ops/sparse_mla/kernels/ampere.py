"""Sparse MLA over plain rows for blocks of 16 or 32 heads, in Gluon, with the instructions of sm80.

The portable kernel is bound by shared memory, from which every warp reads all the queries in every
step. Here they stay in registers: a warp takes the same quarter of each row in both products, and
the quarters' logits are summed through shared memory.

A step's rows are gathered with cp.async as one commit group. It first refills the stage that the
step before has spent, past the last column with zeros, so that every wait counts as many groups.
Then come the quarters' logits, the online softmax and the weighted sum, with a barrier before each.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from shared_ops.formats.addressing import is_valid, locate
from shared_ops.runtime.gluon_compat import async_load, barrier
from shared_ops.runtime.gluon_helpers import VECTOR_LAYOUT
from shared_ops.runtime.triton_helpers import LOG2_E
from shared_ops.sparse_mla.kernels.ampere_tiles import (
    QUARTERS,
    across,
    count_steps,
    dims_of,
    heads_of,
    load_query_part,
    middle_axis,
    slots_of,
    softmax_layout,
    softmax_step,
    step_shape,
    swizzled,
)
from shared_ops.sparse_mla.kernels.common import LATENT, ROPE, extra_columns, program_place
from shared_ops.sparse_mla.kernels.groups import keep_chosen, load_choosers, token_bits
from shared_ops.sparse_mla.kernels.results import LOWEST_LOGIT, finish_softmax, output_rows


class Buffers(NamedTuple):
    latents: Any  # [stages] of [quarters, rows, 128]
    ropes: Any  # [stages] of [quarters, rows, 16]
    logits: Any  # [quarters, heads, rows]
    weights: Any  # [heads, rows]
    factors: Any  # [heads]: a step's decay, and at last the output's factor


@gluon.jit
def _new_buffers(dtype: gl.constexpr, BLOCK_H: gl.constexpr, STAGES: gl.constexpr):
    ROWS: gl.constexpr = step_shape(gl.num_warps()).rows
    return Buffers(
        gl.allocate_shared_memory(
            dtype,
            [STAGES, QUARTERS, ROWS, LATENT // QUARTERS],
            gl.SwizzledSharedLayout(8, 1, 8, [2, 1, 0]),
        ),
        gl.allocate_shared_memory(
            dtype, [STAGES, QUARTERS, ROWS, ROPE // QUARTERS], swizzled(dtype, ROPE // QUARTERS, 3)
        ),
        gl.allocate_shared_memory(
            gl.float32, [QUARTERS, BLOCK_H, ROWS], swizzled(gl.float32, ROWS, 3)
        ),
        gl.allocate_shared_memory(dtype, [BLOCK_H, ROWS], swizzled(dtype, ROWS, 2)),
        gl.allocate_shared_memory(gl.float32, [BLOCK_H], VECTOR_LAYOUT),
    )


@gluon.jit
def _load_queries(queries, token, head, heads, HAS_ROPE: gl.constexpr):
    q = (load_query_part(queries, token, head, heads, 0, LATENT),)
    if HAS_ROPE:
        q += (load_query_part(queries, token, head, heads, LATENT, ROPE),)
    return q


@gluon.jit
def _marks_of(cache, columns, step, layout: gl.constexpr, GROUP: gl.constexpr):
    """What masks a step's rows: their choosers, or else their slots."""
    STEP: gl.constexpr = step_shape(gl.num_warps())
    if GROUP > 1:
        return load_choosers(cache, columns, step * STEP.rows, gl.arange(0, STEP.rows, layout))
    else:
        return slots_of(columns, step, layout)


@gluon.jit
def _copy(tile, rows, FIRST: gl.constexpr, layout: gl.constexpr):
    sources = across(rows.start, layout) + FIRST + dims_of(QUARTERS * tile.shape[2], layout)
    async_load(tile, sources, across(rows.valid, layout), cache_modifier=".cg")


@gluon.jit
def _start_gathering(buffers, stage, cache, slots, HAS_ROPE: gl.constexpr):
    """Rows that are not valid become zeros."""
    STEP: gl.constexpr = step_shape(gl.num_warps())
    rows = locate(cache, slots)
    _copy(buffers.latents.index(stage), rows, 0, STEP.latent_copy)
    if HAS_ROPE:
        _copy(buffers.ropes.index(stage), rows, LATENT, STEP.rope_copy)
    async_copy.commit_group()


@gluon.jit
def _partial_logits(q, buffers, stage):
    STEP: gl.constexpr = step_shape(gl.num_warps())
    logits = gl.zeros([QUARTERS, q[0].shape[1], STEP.rows], gl.float32, STEP.product)
    logits = mma_v2(q[0], buffers.latents.index(stage).permute((0, 2, 1)).load(STEP.right), logits)
    if len(q) > 1:
        ropes = buffers.ropes.index(stage).permute((0, 2, 1)).load(STEP.right)
        logits = mma_v2(q[1], ropes, logits)
    return logits


@gluon.jit
def _factors(buffers):
    STEP: gl.constexpr = step_shape(gl.num_warps())
    return across(buffers.factors.load(middle_axis(STEP.product)), STEP.product)


@gluon.jit
def _accumulate(sums, buffers, stage):
    STEP: gl.constexpr = step_shape(gl.num_warps())
    weights = buffers.weights.load(gl.SliceLayout(0, STEP.left))[None, :, :]
    weights = weights.broadcast_to([QUARTERS, sums.shape[1], STEP.rows])
    return mma_v2(weights, buffers.latents.index(stage).load(STEP.right), sums * _factors(buffers))


@gluon.jit
def _attend(cache, columns, q, buffers, scale, bits, sums, top, totals, GROUP: gl.constexpr):
    """Adds a range of one cache's columns to the softmax. Also returns whether any was valid."""
    STEP: gl.constexpr = step_shape(gl.num_warps())
    STAGES: gl.constexpr = buffers.latents.shape[0]
    # With a stage to spare, the next step's first product runs beside this step's softmax.
    AHEAD: gl.constexpr = STAGES > 2
    HAS_ROPE: gl.constexpr = len(q) > 1
    all_quarters: gl.constexpr = softmax_layout(top.shape[0], gl.num_warps())
    per_row: gl.constexpr = gl.SliceLayout(0, totals.type.layout)
    first_slots = ()
    for early in gl.static_range(STAGES):
        first_slots += (slots_of(columns, early, STEP.slots),)
    marks = _marks_of(cache, columns, 0, per_row, GROUP)
    for early in gl.static_range(STAGES - 1):
        _start_gathering(buffers, early, cache, first_slots[early], HAS_ROPE)
    steps = gl.cdiv(columns.end, STEP.rows) if GROUP > 1 else count_steps(cache, columns)
    slots, stage, spent = first_slots[STAGES - 1], 0, STAGES - 1
    if AHEAD:
        async_copy.wait_group(STAGES - 2)
        barrier()
        buffers.logits.store(_partial_logits(q, buffers, 0))
    for step in range(steps):
        following = gl.where(stage == STAGES - 1, 0, stage + 1)
        barrier()  # every warp has left the spent stage
        _start_gathering(buffers, spent, cache, slots, HAS_ROPE)
        async_copy.wait_group(STAGES - 2 if AHEAD else STAGES - 1)
        barrier()
        if not AHEAD:
            buffers.logits.store(_partial_logits(q, buffers, stage))
            barrier()
        logits = gl.sum(buffers.logits.load(all_quarters), 0) * scale
        if AHEAD:
            next_logits = _partial_logits(q, buffers, following)
        slots = slots_of(columns, step + STAGES, STEP.slots)
        if GROUP > 1:
            logits = keep_chosen(logits, marks, bits)
        else:
            logits = gl.where(is_valid(cache, marks)[None, :], logits, -float("inf"))
        marks = _marks_of(cache, columns, step + 1, per_row, GROUP)
        top, totals, decay, weights = softmax_step(logits, top, totals)
        buffers.weights.store(weights.to(buffers.weights.dtype))
        buffers.factors.store(decay)
        barrier()
        if AHEAD:
            buffers.logits.store(next_logits)
        sums = _accumulate(sums, buffers, stage)
        stage, spent = following, stage
    async_copy.wait_group(0)  # a second cache, or the output, reuses the stages
    barrier()
    return sums, top, totals, steps > 0


@gluon.jit(do_not_specialize=["split_size"])
def sparse_mla_ampere(
    queries, cache, results, sm_scale, split_size, extra,
    HAS_EXTRA: gl.constexpr, HAS_ROPE: gl.constexpr, SCALED: gl.constexpr, D_V: gl.constexpr,
    BLOCK_H: gl.constexpr, STAGES: gl.constexpr, GROUP: gl.constexpr, SKIP: gl.constexpr,
):  # fmt: skip
    STEP: gl.constexpr = step_shape(gl.num_warps())
    token, first_head, columns = program_place(cache, results.heads, split_size, BLOCK_H)
    if SKIP is not None and SKIP(cache, results, token, BLOCK_H):
        return
    dtype: gl.constexpr = queries.q.dtype.element_ty
    in_product = heads_of(first_head, BLOCK_H, STEP.left)
    q = _load_queries(queries, token, in_product, results.heads, HAS_ROPE)
    buffers = _new_buffers(dtype, BLOCK_H, STAGES)
    summed: gl.constexpr = gl.SliceLayout(0, softmax_layout(BLOCK_H, gl.num_warps()))
    head = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(1, summed))
    scale, bits = sm_scale * LOG2_E, token_bits(results, head, GROUP)
    top = gl.full([BLOCK_H], LOWEST_LOGIT, gl.float32, head.type.layout)
    totals = gl.zeros([BLOCK_H, STEP.rows], gl.float32, summed)  # summed over the rows at the end
    sums = gl.zeros([QUARTERS, BLOCK_H, LATENT // QUARTERS], gl.float32, STEP.product)

    sums, top, totals, has_rows = _attend(
        cache, columns, q, buffers, scale, bits, sums, top, totals, GROUP
    )
    if HAS_EXTRA:
        more = extra_columns(cache, extra, token, split_size)
        sums, top, totals, has_more = _attend(
            extra, more, q, buffers, scale, bits, sums, top, totals, GROUP
        )
        has_rows |= has_more

    buffers.factors.store(finish_softmax(results, token, head, top, gl.sum(totals, 1), has_rows))
    barrier()
    out = gl.convert_layout((sums * _factors(buffers)).to(dtype), STEP.latent_copy)
    own, dims = heads_of(first_head, BLOCK_H, STEP.latent_copy), dims_of(LATENT, STEP.latent_copy)
    gl.store(output_rows(results, token, own) + dims, out, (own < results.heads) & (dims < D_V))
