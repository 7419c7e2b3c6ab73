"""Where an attention kernel puts its results: in the caller's tensors, or as partial results.

`partials` holds, for each (token, head, split), an output of 512 values in 16 bits. Then come as
many maxima, as many sums of weights, and for a scaled format two scales each, all in float32.
Logits are in base 2 until they reach the caller. These functions create no tile, so Gluon can call
them too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.runtime.launch import unspecialized
from shared_ops.runtime.triton_helpers import LN_2, LOG2_E
from shared_ops.sparse_mla.kernels.common import LATENT

PARTIAL_SIZE = LATENT.value + 8  # in 16-bit elements
# The running maximum starts finite, so that a tile with no valid slot gives no −inf − −inf.
LOWEST_LOGIT = tl.constexpr(-1e30)


@unspecialized("max_logits", "lse", "sink", "heads")
class Results(NamedTuple):
    out: Any
    token_stride: Any
    head_stride: Any
    max_logits: Any
    lse: Any
    partials: Any
    sink: Any  # or None
    heads: Any


@triton.jit
def partial_statistics(results, count):
    """The maxima, the sums and the scales of `count` partial results."""
    maxima = (results.partials + count.to(tl.int64) * LATENT).to(tl.pointer_type(tl.float32))
    return maxima, maxima + count, maxima + 2 * count


@triton.jit
def _own_statistics(results, BLOCK_H: tl.constexpr):
    tokens = tl.num_programs(0) // tl.cdiv(results.heads, BLOCK_H)
    return partial_statistics(results, tokens * results.heads * tl.num_programs(1))


@triton.jit
def _partial_index(results, token, head):
    return (token * results.heads + head) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def sink_weight(results, head, top):
    weight = 0.0
    if results.sink is not None:
        weight = tl.exp2(tl.load(results.sink + head, head < results.heads, 0.0) * LOG2_E - top)
    return weight


@triton.jit
def store_statistics(results, row, top, total, mask):
    empty = total == 0
    tl.store(results.max_logits + row, tl.where(empty, -float("inf"), top * LN_2), mask)
    tl.store(results.lse + row, tl.where(empty, float("inf"), (top + tl.log2(total)) * LN_2), mask)


@triton.jit
def finish_softmax(results, token, head, top, total, has_rows):
    """Store this program's statistics. Returns the factor for its output."""
    # Rows whose logits are all below LOWEST_LOGIT must not pass for no rows.
    total = tl.where(has_rows & (total == 0), float("nan"), total)
    row, is_head = _partial_index(results, token, head), head < results.heads
    denominator = total
    if tl.num_programs(1) > 1:
        maxima, totals, _ = _own_statistics(results, head.shape[0])
        tl.store(maxima + row, top, is_head)
        tl.store(totals + row, total, is_head)
    else:
        store_statistics(results, row, top, total, is_head)
        denominator += sink_weight(results, head, top)
    return tl.where(total == 0, 0.0, 1 / denominator)


@triton.jit
def scale_partial(results, token, head, peak, factor, HALF: tl.constexpr):
    """Store the scale of half an output. Returns the factor that takes its largest sum to 1.

    With a scaled format, a partial result travels as such values in float16. Its weights were
    rounded together with the rows' scales, and a second rounding to bfloat16 would exceed the
    tolerance.
    """
    _, _, scales = _own_statistics(results, head.shape[0])
    peak = tl.maximum(peak, 1e-30)
    place = _partial_index(results, token, head) * 2 + HALF
    tl.store(scales + place, peak * factor, mask=head < results.heads)
    return 1 / peak


@triton.jit
def float16_bits(values, dtype: tl.constexpr):
    """Rounded to float16, for memory that is typed as `dtype`."""
    return values.to(tl.float16).to(dtype, bitcast=True)


@triton.jit
def output_rows(results, token, head):
    """Where each head's output starts: in `out`, or in `partials` when the columns are split."""
    base = results.out
    offsets = token * results.token_stride + head.to(tl.int64) * results.head_stride
    partial = _partial_index(results, token, head) * LATENT
    if tl.num_programs(1) > 1:
        base, offsets = results.partials, partial
    return base + offsets
