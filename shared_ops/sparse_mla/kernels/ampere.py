"""Sparse MLA over plain rows for blocks of 16 or 32 heads, in Gluon, with the instructions of sm80.

The portable kernel is bound by shared memory, from which every warp reads all the queries in every
step. Here they stay in registers: two of the eight warps take a quarter of each row, in both
products, and the quarters' logits are summed through shared memory.

A step is 32 rows, gathered with cp.async as one commit group. It first refills the stage that the
step before has spent, past the last column with zeros, so that every wait counts as many groups.
Then come the quarters' logits, the online softmax and the weighted sum, with a barrier before each.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from shared_ops.formats.addressing import is_valid, locate
from shared_ops.runtime.gluon_compat import async_load, barrier
from shared_ops.runtime.triton_helpers import LOG2_E
from shared_ops.sparse_mla.kernels.common import (
    LATENT,
    ROPE,
    extra_columns,
    load_slots,
    program_place,
)
from shared_ops.sparse_mla.kernels.groups import keep_chosen, load_choosers, token_bits
from shared_ops.sparse_mla.kernels.results import LOWEST_LOGIT, finish_softmax, output_rows

_ROWS = gl.constexpr(32)  # of a step
_SCAN = gl.constexpr(2048)
_QUARTERS = gl.constexpr(4)  # of a row: the first axis of most tiles

_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 2], [1, 16, 8]))
_LEFT = gl.constexpr(gl.DotOperandLayout(0, _PRODUCT.value, 2))
_RIGHT = gl.constexpr(gl.DotOperandLayout(1, _PRODUCT.value, 2))
# In both, the same eight threads have a row to themselves.
_LATENT_COPY = gl.constexpr(gl.BlockedLayout([1, 1, 8], [1, 4, 8], [1, 8, 1], [2, 1, 0]))
_ROPE_COPY = gl.constexpr(gl.BlockedLayout([1, 1, 8], [4, 4, 2], [1, 8, 1], [2, 0, 1]))
_SLOTS = gl.constexpr(gl.SliceLayout(0, gl.SliceLayout(2, _LATENT_COPY.value)))
_FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


class Buffers(NamedTuple):
    latents: Any  # [stages] of [quarters, rows, 128]
    ropes: Any  # [stages] of [quarters, rows, 16]
    logits: Any  # [quarters, heads, rows]
    weights: Any  # [heads, rows]
    factors: Any  # [heads]: a step's decay, and at last the output's factor


@gluon.constexpr_function
def _softmax_layout(heads):
    """A thread holds all the quarters of its logits, and a warp all the logits of its heads."""
    per_warp = heads // 8
    return gl.BlockedLayout([4, 1, per_warp], [1, per_warp, 32 // per_warp], [1, 8, 1], [2, 1, 0])


@gluon.constexpr_function
def _middle_axis(layout):
    return gl.SliceLayout(0, gl.SliceLayout(2, layout))


@gluon.jit
def _new_buffers(dtype: gl.constexpr, BLOCK_H: gl.constexpr, STAGES: gl.constexpr):
    return Buffers(
        gl.allocate_shared_memory(
            dtype,
            [STAGES, _QUARTERS, _ROWS, LATENT // _QUARTERS],
            gl.SwizzledSharedLayout(8, 1, 8, [2, 1, 0]),
        ),
        gl.allocate_shared_memory(
            dtype,
            [STAGES, _QUARTERS, _ROWS, ROPE // _QUARTERS],
            gl.SwizzledSharedLayout(8, 4, 2, [2, 1, 0]),
        ),
        gl.allocate_shared_memory(
            gl.float32, [_QUARTERS, BLOCK_H, _ROWS], gl.SwizzledSharedLayout(8, 1, 4, [2, 1, 0])
        ),
        gl.allocate_shared_memory(
            dtype, [BLOCK_H, _ROWS], gl.SwizzledSharedLayout(8, 2, 4, [1, 0])
        ),
        gl.allocate_shared_memory(gl.float32, [BLOCK_H], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )


@gluon.jit
def _across(values, layout: gl.constexpr):
    """One value for each row or head, as [1, rows, 1]."""
    return gl.convert_layout(values, _middle_axis(layout))[None, :][:, :, None]


@gluon.jit
def _dims(WIDTH: gl.constexpr, layout: gl.constexpr):
    """0 to WIDTH, as [quarters, 1, WIDTH / quarters]."""
    flat: gl.constexpr = gl.SliceLayout(1, layout)
    quarter = gl.arange(0, _QUARTERS, gl.SliceLayout(1, flat))[:, None]
    within = gl.arange(0, WIDTH // _QUARTERS, gl.SliceLayout(0, flat))[None, :]
    return (quarter * (WIDTH // _QUARTERS) + within)[:, None, :]


@gluon.jit
def _heads(first_head, BLOCK_H: gl.constexpr, layout: gl.constexpr):
    return _across(first_head + gl.arange(0, BLOCK_H, _middle_axis(layout)), layout)


@gluon.jit
def _load_queries(queries, token, head, heads, HAS_ROPE: gl.constexpr):
    rows = queries.q + token * queries.token_stride + head.to(gl.int64) * queries.head_stride
    q = (gl.load(rows + _dims(LATENT, _LEFT), head < heads, 0.0),)
    if HAS_ROPE:
        q += (gl.load(rows + LATENT + _dims(ROPE, _LEFT), head < heads, 0.0),)
    return q


@gluon.jit
def _slots_of(columns, step, layout: gl.constexpr):
    return load_slots(columns, columns.start + step * _ROWS + gl.arange(0, _ROWS, layout))


@gluon.jit
def _count_steps(cache, columns):
    """The steps up to the last valid column. Short requests end in a long run of −1."""
    last = gl.zeros([_SCAN], gl.int32, _FLAT)
    for first in range(columns.start, columns.end, _SCAN):
        scanned = first + gl.arange(0, _SCAN, _FLAT)
        last = gl.where(is_valid(cache, load_slots(columns, scanned)), scanned + 1, last)
    return gl.cdiv(gl.maximum(gl.max(last, 0) - columns.start, 0), _ROWS)


@gluon.jit
def _marks_of(cache, columns, step, layout: gl.constexpr, GROUP: gl.constexpr):
    """What masks a step's rows: their choosers, or else their slots."""
    if GROUP > 1:
        return load_choosers(cache, columns, step * _ROWS, gl.arange(0, _ROWS, layout))
    else:
        return _slots_of(columns, step, layout)


@gluon.jit
def _copy(tile, rows, FIRST: gl.constexpr, layout: gl.constexpr):
    sources = _across(rows.start, layout) + FIRST + _dims(_QUARTERS * tile.shape[2], layout)
    async_load(tile, sources, _across(rows.valid, layout), cache_modifier=".cg")


@gluon.jit
def _start_gathering(buffers, stage, cache, slots, HAS_ROPE: gl.constexpr):
    """Rows that are not valid become zeros."""
    rows = locate(cache, slots)
    _copy(buffers.latents.index(stage), rows, 0, _LATENT_COPY)
    if HAS_ROPE:
        _copy(buffers.ropes.index(stage), rows, LATENT, _ROPE_COPY)
    async_copy.commit_group()


@gluon.jit
def _partial_logits(q, buffers, stage):
    logits = gl.zeros([_QUARTERS, q[0].shape[1], _ROWS], gl.float32, _PRODUCT)
    logits = mma_v2(q[0], buffers.latents.index(stage).permute((0, 2, 1)).load(_RIGHT), logits)
    if len(q) > 1:
        logits = mma_v2(q[1], buffers.ropes.index(stage).permute((0, 2, 1)).load(_RIGHT), logits)
    return logits


@gluon.jit
def _factors(buffers):
    return _across(buffers.factors.load(_middle_axis(_PRODUCT)), _PRODUCT)


@gluon.jit
def _accumulate(sums, buffers, stage):
    weights = buffers.weights.load(gl.SliceLayout(0, _LEFT))[None, :, :]
    weights = weights.broadcast_to([_QUARTERS, sums.shape[1], _ROWS])
    return mma_v2(weights, buffers.latents.index(stage).load(_RIGHT), sums * _factors(buffers))


@gluon.jit
def _attend(cache, columns, q, buffers, scale, bits, sums, top, totals, GROUP: gl.constexpr):
    """Adds a range of one cache's columns to the softmax. Also returns whether any was valid."""
    STAGES: gl.constexpr = buffers.latents.shape[0]
    # With a stage to spare, the next step's first product runs beside this step's softmax.
    AHEAD: gl.constexpr = STAGES > 2
    HAS_ROPE: gl.constexpr = len(q) > 1
    all_quarters: gl.constexpr = _softmax_layout(top.shape[0])
    per_row: gl.constexpr = gl.SliceLayout(0, totals.type.layout)
    first_slots = ()
    for early in gl.static_range(STAGES):
        first_slots += (_slots_of(columns, early, _SLOTS),)
    marks = _marks_of(cache, columns, 0, per_row, GROUP)
    for early in gl.static_range(STAGES - 1):
        _start_gathering(buffers, early, cache, first_slots[early], HAS_ROPE)
    steps = gl.cdiv(columns.end, _ROWS) if GROUP > 1 else _count_steps(cache, columns)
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
        slots = _slots_of(columns, step + STAGES, _SLOTS)
        if GROUP > 1:
            logits = keep_chosen(logits, marks, bits)
        else:
            logits = gl.where(is_valid(cache, marks)[None, :], logits, -float("inf"))
        marks = _marks_of(cache, columns, step + 1, per_row, GROUP)
        new_top = gl.maximum(top, gl.max(logits, 1))
        decay, weights = gl.exp2(top - new_top), gl.exp2(logits - new_top[:, None])
        top, totals = new_top, totals * decay[:, None] + weights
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
    token, first_head, columns = program_place(cache, results.heads, split_size, BLOCK_H)
    if SKIP is not None and SKIP(cache, results, token, BLOCK_H):
        return
    dtype: gl.constexpr = queries.q.dtype.element_ty
    q = _load_queries(queries, token, _heads(first_head, BLOCK_H, _LEFT), results.heads, HAS_ROPE)
    buffers = _new_buffers(dtype, BLOCK_H, STAGES)
    summed: gl.constexpr = gl.SliceLayout(0, _softmax_layout(BLOCK_H))
    head = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(1, summed))
    scale, bits = sm_scale * LOG2_E, token_bits(results, head, GROUP)
    top = gl.full([BLOCK_H], LOWEST_LOGIT, gl.float32, head.type.layout)
    totals = gl.zeros([BLOCK_H, _ROWS], gl.float32, summed)  # summed over the rows at the end
    sums = gl.zeros([_QUARTERS, BLOCK_H, LATENT // _QUARTERS], gl.float32, _PRODUCT)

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
    out = gl.convert_layout((sums * _factors(buffers)).to(dtype), _LATENT_COPY)
    own, dims = _heads(first_head, BLOCK_H, _LATENT_COPY), _dims(LATENT, _LATENT_COPY)
    gl.store(output_rows(results, token, own) + dims, out, (own < results.heads) & (dims < D_V))
