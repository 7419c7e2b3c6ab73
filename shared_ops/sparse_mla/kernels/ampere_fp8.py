"""The kernel of `ampere.py` for fp8_ds_mla rows, and for fp8_nope's, their first part.

A warp's quarter of a row is one scale group. The e4m3 values stay in shared memory as pairs, and in
each product one thread decodes a value, for all the heads. Even and odd values take a product each.
The arithmetic is the portable kernel's: float16 keys, in which a NaN byte overflows, bfloat16
values, and float32 scales on the logits and the weights. From sm89 on, the GPU converts the keys.

A step has two halves, with a barrier before each. The first takes this step's softmax beside the
next step's logits, and reads the last of its stage. The second refills that stage beside the
weighted sum. With LAZY, the softmax subtracts a ceiling some way above the greatest logit so far,
so that few steps have to rescale the sums.

The slots come through the stages too. A plain load would queue behind the gathers before it, and
every step would wait for it, however many stages were in flight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from shared_ops.runtime.e4m3 import KEY_GAIN, power_of_two_scale
from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.triton_helpers import LOG2_E
from shared_ops.sparse_mla.kernels.ampere_fp8_steps import (
    PAIRS,
    Softmax,
    accumulate,
    decayed,
    first_half,
    has_decay,
    load_weights,
    new_buffers,
    partial_logits,
    start_gathering,
)
from shared_ops.sparse_mla.kernels.ampere_tiles import (
    QUARTERS,
    across,
    count_steps,
    dims_of,
    heads_of,
    load_factors,
    load_query_part,
    middle_axis,
    slots_of,
    softmax_layout,
    step_shape,
)
from shared_ops.sparse_mla.kernels.common import LATENT, ROPE, extra_columns, program_place
from shared_ops.sparse_mla.kernels.results import (
    LOWEST_LOGIT,
    finish_softmax,
    float16_bits,
    output_rows,
    scale_partial,
)


@gluon.jit
def _load_queries(
    queries, cache, token, first_head, heads, BLOCK_H: gl.constexpr, HAS_ROPE: gl.constexpr
):
    """The even and the odd values in float16, the factor for their logits, and any rope."""
    STEP: gl.constexpr = step_shape(gl.num_warps())
    head = heads_of(first_head, BLOCK_H, gl.DotOperandLayout(0, STEP.product, 4))
    latent = load_query_part(queries, token, head, heads, 0, LATENT).to(gl.float32)
    unit = power_of_two_scale(gl.max(gl.abs(latent), 2) * (1 / 128))  # 128 × 448 fits float16
    latent = (latent * (1 / unit)[:, :, None]).to(gl.float16)
    even, odd = gl.split(latent.reshape([QUARTERS, BLOCK_H, PAIRS, 2]))
    if not cache.NATIVE_E4M3:
        unit *= 1 / KEY_GAIN
    unit = gl.convert_layout(unit, gl.SliceLayout(2, STEP.product))
    q = (gl.convert_layout(even, STEP.left), gl.convert_layout(odd, STEP.left), unit[:, :, None])
    if HAS_ROPE:
        head = heads_of(first_head, BLOCK_H, STEP.left)
        q += (load_query_part(queries, token, head, heads, LATENT, ROPE),)
    return q


@gluon.jit
def _rescale_every_step(cache, columns, steps, q, buffers, scale, sums, softmax):
    STAGES: gl.constexpr = buffers.pairs.shape[0]
    stage = 0
    for step in range(steps):
        following = gl.where(stage == STAGES - 1, 0, stage + 1)
        softmax, next_logits, pairs, refill = first_half(
            cache, columns, step, q, buffers, stage, following, scale, softmax, LAZY=False
        )
        barrier()
        # Shared memory comes first, or the weighted sum would wait behind the copies.
        weights, decays = load_weights(buffers), load_factors(buffers.decays)
        buffers.logits.store(next_logits)
        start_gathering(buffers, stage, cache, columns, step + STAGES, refill, len(q) > 3)
        sums = accumulate(sums, weights, pairs, decays)
        stage = following
    return sums, softmax


@gluon.jit
def _rescale_lazily(cache, columns, steps, q, buffers, scale, sums, softmax):
    """The loop turns between a step's halves, as in `ampere.py`.

    Time any reordering of the second half: those tried took 2% to 7% longer.
    """
    STAGES: gl.constexpr = buffers.pairs.shape[0]
    stage, following = 0, 1
    softmax, next_logits, pairs, refill = first_half(
        cache, columns, 0, q, buffers, stage, following, scale, softmax, LAZY=True
    )
    for step in range(steps - 1):
        barrier()
        if has_decay(buffers):
            sums = decayed(sums, load_factors(buffers.decays))
        sums = accumulate(sums, load_weights(buffers), pairs)
        buffers.logits.store(next_logits)
        start_gathering(buffers, stage, cache, columns, step + STAGES, refill, len(q) > 3)
        stage, following = following, gl.where(following == STAGES - 1, 0, following + 1)
        softmax, next_logits, pairs, refill = first_half(
            cache, columns, step + 1, q, buffers, stage, following, scale, softmax, LAZY=True
        )
    barrier()
    sums = decayed(sums, load_factors(buffers.decays))
    return accumulate(sums, load_weights(buffers), pairs), softmax


@gluon.jit
def _attend(cache, columns, q, buffers, scale, sums, softmax, LAZY: gl.constexpr):
    """Adds a range of one cache's columns to the softmax. Also returns whether any was valid."""
    STAGES: gl.constexpr = buffers.pairs.shape[0]
    loop: gl.constexpr = _rescale_lazily if LAZY else _rescale_every_step
    first_slots = ()
    for early in gl.static_range(STAGES):
        first_slots += (slots_of(columns, early),)
    for early in gl.static_range(STAGES):
        start_gathering(buffers, early, cache, columns, early, first_slots[early], len(q) > 3)
    steps = count_steps(cache, columns)
    async_copy.wait_group(STAGES - 1)
    barrier()
    buffers.logits.store(partial_logits(q, cache, buffers, 0))
    sums, softmax = loop(cache, columns, steps, q, buffers, scale, sums, softmax)
    async_copy.wait_group(0)  # a second cache, or the output, reuses the stages
    barrier()
    return sums, softmax, steps > 0


@gluon.jit
def _partial_factors(results, token, head, sums, factor):
    """Stores the scales of a partial result's halves, and returns `scale_partial`'s factors."""
    by_quarters: gl.constexpr = gl.SliceLayout(2, step_shape(gl.num_warps()).product)
    peaks = gl.max(gl.maximum(gl.abs(sums[0]), gl.abs(sums[1])), 2)
    half_of = gl.arange(0, QUARTERS, gl.SliceLayout(1, by_quarters))[:, None] // 2
    factors = gl.zeros(peaks.shape, gl.float32, by_quarters)
    for half in gl.static_range(2):
        peak = gl.max(gl.where(half_of == half, peaks, 0.0), 0)
        own = scale_partial(results, token, head, peak, factor, half)
        factors = gl.where(half_of == half, own[None, :], factors)
    return factors[:, :, None]


@gluon.jit
def _store_outputs(results, token, first_head, sums, factor, D_V: gl.constexpr):
    STEP: gl.constexpr = step_shape(gl.num_warps())
    BLOCK_H: gl.constexpr = factor.shape[0]
    factor = gl.convert_layout(factor, middle_axis(STEP.product))
    if gl.num_programs(1) > 1:
        head = first_head + gl.arange(0, BLOCK_H, middle_axis(STEP.product))
        factors = _partial_factors(results, token, head, sums, factor)
        even = float16_bits(sums[0] * factors, gl.bfloat16)
        odd = float16_bits(sums[1] * factors, gl.bfloat16)
    else:
        even = (sums[0] * across(factor, STEP.product)).to(gl.bfloat16)
        odd = (sums[1] * across(factor, STEP.product)).to(gl.bfloat16)
    out = gl.join(even, odd).reshape([QUARTERS, BLOCK_H, 2 * PAIRS])
    own, dims = heads_of(first_head, BLOCK_H, STEP.latent_copy), dims_of(LATENT, STEP.latent_copy)
    mask = (own < results.heads) & (dims < D_V)
    targets = output_rows(results, token, own) + dims
    gl.store(targets, gl.convert_layout(out, STEP.latent_copy), mask)


@gluon.jit(do_not_specialize=["split_size"])
def sparse_mla_ampere_fp8(
    queries, cache, results, sm_scale, split_size, extra,
    HAS_EXTRA: gl.constexpr, HAS_ROPE: gl.constexpr, SCALED: gl.constexpr, D_V: gl.constexpr,
    BLOCK_H: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    STEP: gl.constexpr = step_shape(gl.num_warps())
    # At 32 heads it saves 3% to 7%. At 16, decode took 3% longer and prefill up to 14%.
    LAZY: gl.constexpr = BLOCK_H > 16
    token, first_head, columns = program_place(cache, results.heads, split_size, BLOCK_H)
    q = _load_queries(queries, cache, token, first_head, results.heads, BLOCK_H, HAS_ROPE)
    buffers, scale = new_buffers(BLOCK_H, STAGES), sm_scale * LOG2_E
    summed: gl.constexpr = gl.SliceLayout(0, softmax_layout(BLOCK_H, gl.num_warps()))
    head = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(1, summed))
    top = gl.full([BLOCK_H], LOWEST_LOGIT, gl.float32, head.type.layout)
    totals = gl.zeros([BLOCK_H, STEP.rows], gl.float32, summed)
    zeros = gl.zeros([QUARTERS, BLOCK_H, PAIRS], gl.float32, STEP.product)
    sums, softmax = (zeros, zeros), Softmax(top, top, totals)

    sums, softmax, has_rows = _attend(cache, columns, q, buffers, scale, sums, softmax, LAZY)
    if HAS_EXTRA:
        more = extra_columns(cache, extra, token, split_size)
        sums, softmax, has_more = _attend(extra, more, q, buffers, scale, sums, softmax, LAZY)
        has_rows |= has_more

    to_top = gl.exp2(softmax.ceiling - softmax.top) if LAZY else 1.0
    total = gl.sum(softmax.totals, 1) * to_top
    factor = finish_softmax(results, token, head, softmax.top, total, has_rows) * to_top
    _store_outputs(results, token, first_head, sums, factor, D_V)
