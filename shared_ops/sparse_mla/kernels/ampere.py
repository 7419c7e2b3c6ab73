"""Sparse MLA over plain rows for blocks of 16 or 32 heads, in Gluon, with the instructions of sm80.

The portable kernel is bound by shared memory, from which every warp reads all the queries in every
step. Here they stay in registers: a warp takes the same quarter of each row in both products, and
the quarters' logits are summed through shared memory.

A step takes 16 or 32 rows through those products and the online softmax between them, and starts
gathering a later step's rows with cp.async, as one commit group. Past the last column they are
zeros, so that every wait counts as many groups. There is a loop for two stages and one for three.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.triton_helpers import LOG2_E
from shared_ops.sparse_mla.kernels.ampere_steps import (
    Softmax,
    accumulate,
    load_logits,
    load_picks,
    load_values,
    new_exchange,
    new_stages,
    partial_logits,
    stage_at,
    start_gathering,
    weigh,
)
from shared_ops.sparse_mla.kernels.ampere_tiles import (
    QUARTERS,
    count_steps,
    dims_of,
    heads_of,
    load_factors,
    load_query_part,
    softmax_layout,
    step_shape,
)
from shared_ops.sparse_mla.kernels.common import LATENT, ROPE, extra_columns, program_place
from shared_ops.sparse_mla.kernels.groups import token_bits
from shared_ops.sparse_mla.kernels.results import LOWEST_LOGIT, finish_softmax, output_rows


@gluon.jit
def _load_queries(queries, token, first_head, heads, BLOCK_H: gl.constexpr, HAS_ROPE: gl.constexpr):
    """The latent part is not yet in the product's layout, which loads four bytes at a time."""
    STEP: gl.constexpr = step_shape(gl.num_warps())
    head = heads_of(first_head, BLOCK_H, STEP.whole_heads)
    q = (load_query_part(queries, token, head, heads, 0, LATENT),)
    if HAS_ROPE:
        head = heads_of(first_head, BLOCK_H, STEP.left)
        q += (load_query_part(queries, token, head, heads, LATENT, ROPE),)
    return q


@gluon.jit
def _first_picks(cache, columns, STAGES: gl.constexpr, GROUP: gl.constexpr):
    """Those of the stages that fill before the loop, and of its first gather."""
    picks = ()
    for step in gl.static_range(4 if STAGES == 3 else 2):
        picks += (load_picks(cache, columns, step, GROUP),)
    return picks


@gluon.jit
def _fill(stages, cache, picks, HAS_ROPE: gl.constexpr):
    """Starts gathering all the picks but the last, which it returns."""
    for at in gl.static_range(len(picks) - 1):
        start_gathering(stage_at(stages, at), cache, picks[at], HAS_ROPE)
    return picks[len(picks) - 1]


@gluon.jit
def _attend_in_two_stages(
    cache, columns, steps, picks, q, stages, exchange, scale, bits, softmax, GROUP: gl.constexpr
):
    """The logits, the softmax and the weighted sum follow each other, while one stage fills."""
    for step in range(steps):
        stage = stage_at(stages, step & 1)
        barrier()  # every warp has left the other stage
        start_gathering(stage_at(stages, ~step & 1), cache, picks, len(q) > 1)
        async_copy.wait_group(1)
        barrier()
        exchange.logits.store(partial_logits(q, stage))
        barrier()
        logits = load_logits(exchange, stage, scale, bits, GROUP)
        picks = load_picks(cache, columns, step + 2, GROUP)
        softmax = weigh(softmax, logits, exchange)
        barrier()
        softmax = accumulate(softmax, exchange, load_values(stage))
    return softmax


@gluon.jit
def _first_half(q, stages, at, following, exchange, scale, bits, softmax, GROUP: gl.constexpr):
    """A step's softmax beside the next one's logits. It takes its values out of their stage."""
    stage = stage_at(stages, at)
    async_copy.wait_group(1)
    barrier()
    logits = load_logits(exchange, stage, scale, bits, GROUP)
    next_logits = partial_logits(q, stage_at(stages, following))
    values = load_values(stage)
    return weigh(softmax, logits, exchange), next_logits, values


@gluon.jit
def _attend_in_three_stages(
    cache, columns, steps, picks, q, stages, exchange, scale, bits, softmax, GROUP: gl.constexpr
):
    """A step's second half refills its stage beside the weighted sum.

    Copies hold up every read of shared memory that follows them, so the sum must have none left.
    The loop turns between the halves, which lets ptxas run that sum on into the next step's reads.
    Time any reordering: one that lets `picks` share a scoreboard with a read loses a quarter.
    """
    async_copy.wait_group(2)
    barrier()
    exchange.logits.store(partial_logits(q, stage_at(stages, 0)))
    at, following = 0, 1
    softmax, next_logits, values = _first_half(
        q, stages, at, following, exchange, scale, bits, softmax, GROUP
    )
    for step in range(steps - 1):
        barrier()
        softmax = accumulate(softmax, exchange, values)
        exchange.logits.store(next_logits)
        later = load_picks(cache, columns, step + 4, GROUP)
        start_gathering(stage_at(stages, at), cache, picks, len(q) > 1)
        picks, at, following = later, following, gl.where(following == 2, 0, following + 1)
        softmax, next_logits, values = _first_half(
            q, stages, at, following, exchange, scale, bits, softmax, GROUP
        )
    barrier()
    return accumulate(softmax, exchange, values)


@gluon.jit
def _attend(cache, columns, picks, q, stages, exchange, scale, bits, softmax, GROUP: gl.constexpr):
    """Adds a range of one cache's columns to the softmax. Also returns whether any was valid."""
    STAGES: gl.constexpr = stages.choosers.shape[0]
    ROWS: gl.constexpr = stages.choosers.shape[1]
    loop: gl.constexpr = _attend_in_three_stages if STAGES == 3 else _attend_in_two_stages
    steps = gl.cdiv(columns.end, ROWS) if GROUP > 1 else count_steps(cache, columns)
    softmax = loop(cache, columns, steps, picks, q, stages, exchange, scale, bits, softmax, GROUP)
    async_copy.wait_group(0)  # a second cache, or the output, reuses the stages
    barrier()
    return softmax, steps > 0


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
    picks = _first_picks(cache, columns, STAGES, GROUP)
    q = _load_queries(queries, token, first_head, results.heads, BLOCK_H, HAS_ROPE)
    barrier()  # or these loads sink below the first gather, and their latencies add up
    stages = new_stages(dtype, STAGES)
    picks = _fill(stages, cache, picks, HAS_ROPE)
    q = [gl.convert_layout(part, STEP.left) for part in q]
    exchange = new_exchange(dtype, BLOCK_H)
    summed: gl.constexpr = gl.SliceLayout(0, softmax_layout(BLOCK_H, gl.num_warps()))
    head = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(1, summed))
    scale, bits = sm_scale * LOG2_E, token_bits(results, head, GROUP)
    softmax = Softmax(
        gl.zeros([QUARTERS, BLOCK_H, LATENT // QUARTERS], gl.float32, STEP.product),
        gl.full([BLOCK_H], LOWEST_LOGIT, gl.float32, head.type.layout),
        gl.zeros([BLOCK_H, STEP.rows], gl.float32, summed),
    )

    softmax, has_rows = _attend(
        cache, columns, picks, q, stages, exchange, scale, bits, softmax, GROUP
    )
    if HAS_EXTRA:
        more = extra_columns(cache, extra, token, split_size)
        picks = _fill(stages, extra, _first_picks(extra, more, STAGES, GROUP), HAS_ROPE)
        softmax, has_more = _attend(
            extra, more, picks, q, stages, exchange, scale, bits, softmax, GROUP
        )
        has_rows |= has_more

    total = gl.sum(softmax.totals, 1)
    exchange.factors.store(finish_softmax(results, token, head, softmax.top, total, has_rows))
    barrier()
    out = (softmax.sums * load_factors(exchange.factors)).to(dtype)
    out = gl.convert_layout(out, STEP.whole_heads)
    own, dims = heads_of(first_head, BLOCK_H, STEP.whole_heads), dims_of(LATENT, STEP.whole_heads)
    gl.store(output_rows(results, token, own) + dims, out, (own < results.heads) & (dims < D_V))
