"""Joining the partial results of a token's splits, each weighted by its share of the softmax."""

import triton
import triton.language as tl

from shared_ops.runtime.triton_helpers import round_to
from shared_ops.sparse_mla.kernels.common import LATENT
from shared_ops.sparse_mla.kernels.results import (
    LOWEST_LOGIT,
    partial_statistics,
    sink_weight,
    store_statistics,
)


@triton.jit(do_not_specialize=["splits"])
def sparse_mla_merge(
    results, splits,
    D_V: tl.constexpr, SCALED: tl.constexpr, MAX_SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
    WAIT: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK_D values of one token's head.

    Given a WAIT for the attention kernel, it may start while that runs, which hides its launch.
    """
    row = tl.program_id(0).to(tl.int64)
    token, head = row // results.heads, row % results.heads
    dims = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    partial = row * splits + tl.arange(0, MAX_SPLITS)
    exists = tl.arange(0, MAX_SPLITS) < splits
    maxima, totals, scales = partial_statistics(results, tl.num_programs(0) * splits)
    if WAIT is not None:
        WAIT()
    values = tl.load(
        results.partials + partial[:, None] * LATENT + dims[None, :],
        mask=exists[:, None] & (dims < D_V)[None, :],
        other=0.0,
    )
    if SCALED:
        tl.static_assert(2 * BLOCK_D == LATENT)
        values = values.to(tl.float16, bitcast=True)
        scales = tl.load(scales + partial * 2 + tl.program_id(1), mask=exists, other=0.0)
    maxima = tl.load(maxima + partial, mask=exists, other=LOWEST_LOGIT)
    totals = tl.load(totals + partial, mask=exists, other=0.0)

    top = tl.max(maxima)
    weights = totals * tl.exp2(maxima - top)
    total = tl.sum(weights)
    denominator = total + sink_weight(results, head, top)
    if SCALED:
        weights *= scales
    result = tl.sum(values.to(tl.float32) * weights[:, None], 0)
    result *= tl.where(total == 0, 0.0, 1 / denominator)
    out = results.out + token * results.token_stride + head * results.head_stride
    tl.store(out + dims, round_to(result, out.dtype.element_ty), mask=dims < D_V)
    store_statistics(results, row, top, total, tl.program_id(1) == 0)
