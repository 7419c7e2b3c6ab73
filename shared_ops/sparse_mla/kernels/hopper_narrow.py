"""Sparse MLA on sm90 for up to 32 heads, which would leave most rows of a product empty.

Everything is transposed: the gathered rows fill the product's rows, and the heads its columns.
One warp group computes while another gathers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.gluon_helpers import before_specializing, signal
from shared_ops.runtime.triton_helpers import LOG2_E
from shared_ops.sparse_mla.kernels.common import (
    GROUP,
    GROUPS,
    LOWEST_LOGIT,
    UNALIGNED,
    UNSPECIALIZED,
    finish_softmax,
    output_rows,
    program_place,
    scale_part,
)
from shared_ops.sparse_mla.kernels.hopper_gather import gather
from shared_ops.sparse_mla.kernels.hopper_output import output_bits
from shared_ops.sparse_mla.kernels.hopper_ring import (
    MATRIX_LAYOUT,
    PAIRED_TILES,
    ROWS,
    TILE_LAYOUT,
    Selection,
    await_half,
    await_queries,
    count_steps,
    new_ring,
    release_first_half,
    scan_slots,
    stage_of,
    start_loading_queries,
    tile_of,
)

_WARPS = gl.constexpr(4)
_STORE_LAYOUT = gl.constexpr(gl.BlockedLayout([8, 1], [16, 2], [1, 4], [0, 1]))


@gluon.jit
def _logits(queries, q_rope, ring, step, zeros, HAS_ROPE: gl.constexpr, FP8: gl.constexpr):
    """[ROWS, heads], the rows' biases, and each group's scales if there are any."""
    stage = stage_of(ring, step)
    # With 32 heads the products are the bottleneck, and a second wait costs 4% more than it hides.
    BY_HALVES: gl.constexpr = FP8 or zeros.shape[1] <= 16
    PAIRED: gl.constexpr = ring.tiles.shape[0] == PAIRED_TILES
    logits, products, scales = zeros, (), ()
    for group in gl.static_range(GROUPS):
        if group == 0 or (group == 2 and BY_HALVES):
            await_half(ring, step, group // 2 if BY_HALVES else 1)
        keys = tile_of(ring, step, group)
        # The shift gives 0. It keeps descriptors from being computed early, and spilled.
        query = queries.index(group + (step >> 30) if PAIRED else group).permute((1, 0))
        if FP8:
            products += (warpgroup_mma(keys, query, zeros, use_acc=False, is_async=True),)
        else:
            logits = warpgroup_mma(keys, query, logits, use_acc=group > 0, is_async=True)
    if HAS_ROPE:
        keys, query = ring.ropes.index(stage), q_rope.permute((1, 0))
        logits = warpgroup_mma(keys, query, logits, use_acc=not FP8, is_async=True)
    if FP8:
        for group in gl.static_range(GROUPS):
            vector = ring.scales.index(stage).slice(group, 1).permute((1, 0))
            scales += (vector.load(zeros.type.layout),)
    biases = ring.biases.index(stage).load(gl.SliceLayout(1, zeros.type.layout))[:, None]
    products = warpgroup_mma_wait(0, deps=(logits,) + products)  # noqa: RUF005
    if FP8:
        logits = products[0]
        for group in gl.static_range(GROUPS):
            logits += products[group + 1] * scales[group]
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
def _attend(queries, q_rope, ring, steps, scale, HAS_ROPE: gl.constexpr, FP8: gl.constexpr):
    heads: gl.constexpr = q_rope.shape[0]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, heads, 16])
    if FP8:
        scaled_weights = gl.allocate_shared_memory(
            queries.dtype, [GROUPS, heads, ROWS], TILE_LAYOUT
        )
    maxima = gl.allocate_shared_memory(gl.float32, [_WARPS, heads], MATRIX_LAYOUT)
    top = gl.full([1, heads], LOWEST_LOGIT, gl.float32, layout)
    zeros = gl.zeros([ROWS, heads], gl.float32, layout)
    totals = zeros  # summing over rows crosses warps, so it waits until the end
    empty = gl.zeros([GROUP, heads], gl.float32, layout)
    sums = (empty, empty, empty, empty)
    await_queries()
    for step in range(steps):
        stage = stage_of(ring, step)
        logits, biases, scales = _logits(queries, q_rope, ring, step, zeros, HAS_ROPE, FP8)
        logits = logits * scale + biases
        new_top = _raise_top(top, logits, maxima)
        decay, weights = gl.exp2(top - new_top), gl.exp2(logits - new_top)
        top, totals = new_top, totals * decay + weights
        if FP8:
            for group in gl.static_range(GROUPS):
                operand = scaled_weights.index(group).permute((1, 0))
                operand.store((weights * scales[group]).to(queries.dtype))
        else:
            # The rope is spent: the maximum above waited for every warp.
            operand = ring.ropes.index(stage).slice(0, heads).permute((1, 0))
            operand.store(weights.to(queries.dtype))
        sums = (sums[0] * decay, sums[1] * decay, sums[2] * decay, sums[3] * decay)
        fence_async_shared()
        barrier()
        pending = ()
        for group in gl.static_range(GROUPS):
            values = tile_of(ring, step, group).permute((1, 0))
            if FP8:
                operand = scaled_weights.index(group).permute((1, 0))
            pending += (warpgroup_mma(values, operand, sums[group], is_async=True),)
        if ring.tiles.shape[0] == PAIRED_TILES:
            early = warpgroup_mma_wait(2, deps=pending[:2])
            release_first_half(ring)
            pending = (early[0], early[1], pending[2], pending[3])
        done = warpgroup_mma_wait(0, deps=pending)
        sums = (done[0], done[1], done[2], done[3])
        signal(ring.released.index(stage))
    return sums[0], sums[1], sums[2], sums[3], gl.max(top, 0), gl.sum(totals, 0)


@gluon.jit(do_not_specialize=UNSPECIALIZED, do_not_specialize_on_alignment=UNALIGNED)
def sparse_mla_narrow(
    q, kv, indices, topk_length, attn_sink, out, max_logits, lse, parts,
    sm_scale, heads, topk, split_size, slot_count,
    q_token_stride, q_head_stride, page_stride, row_stride, indices_stride,
    out_token_stride, out_head_stride,
    HAS_ROPE: gl.constexpr, FP8: gl.constexpr, D_V: gl.constexpr, PAGE_SIZE: gl.constexpr,
    BLOCK_H: gl.constexpr, TILES: gl.constexpr,
    GATHER_WARPS: gl.constexpr, GATHER_REGISTERS: gl.constexpr,
):  # fmt: skip
    token, first_head, start, end = program_place(heads, topk, split_size, topk_length, BLOCK_H)
    indices += token * indices_stride
    selection = Selection(indices, start, end, kv, slot_count, page_stride, row_stride)
    first_slots = scan_slots(selection, 0)
    queries, q_rope = start_loading_queries(
        q + token * q_token_stride, first_head, heads, q_head_stride, BLOCK_H, HAS_ROPE
    )
    ring = new_ring(queries.dtype, TILES, 1, GATHER_WARPS)
    steps = count_steps(selection, first_slots)
    before_specializing()
    results = gl.warp_specialize(
        [
            (_attend, (queries, q_rope, ring, steps, sm_scale * LOG2_E, HAS_ROPE, FP8)),
            (gather, (ring, selection, steps, HAS_ROPE, PAGE_SIZE, gl.constexpr(False))),
        ],
        [GATHER_WARPS],
        [GATHER_REGISTERS],
    )

    top, total = results[GROUPS], results[GROUPS + 1]
    head = first_head + gl.arange(0, BLOCK_H, top.type.layout)
    factor = finish_softmax(top, total, token, head, heads, attn_sink, max_logits, lse, parts)
    if FP8 and gl.num_programs(1) > 1:
        peaks = gl.abs(results[0])
        for group in gl.static_range(1, GROUPS):
            peaks = gl.maximum(peaks, gl.abs(results[group]))
        peak = gl.max(peaks, 0)
        scale_part(peak, factor, token, head, heads, parts, 0)  # one peak serves both halves
        factor = scale_part(peak, factor, token, head, heads, parts, 1)
    column = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(0, _STORE_LAYOUT))[None, :]
    rows = output_rows(out, parts, token, column, heads, out_token_stride, out_head_stride)
    for group in gl.static_range(GROUPS):
        dims = group * GROUP + gl.arange(0, GROUP, gl.SliceLayout(1, _STORE_LAYOUT))[:, None]
        result = output_bits(results[group] * factor[None, :], queries.dtype, FP8)
        mask = (column < heads) & (dims < D_V)
        gl.store(rows + dims, gl.convert_layout(result, _STORE_LAYOUT), mask)
