"""Which keys a scoring program takes, on a grid of (tokens, splits).

A program's span is a range of one request's keys. Where GROUP neighbouring tokens belong to one
request, their programs pool their splits, and each scores its span for all of them: a tile of keys
is then loaded once for the group.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.indexer.kernels.pages import table_row_of, visible_keys
from shared_ops.runtime.launch import unspecialized

# The scoring kernels' arguments that change with the batch, and so must not cause a compilation.
BY_BATCH = {
    "do_not_specialize": ["tokens", "min_keys", "out_stride", "min_span"],
    "do_not_specialize_on_alignment": ["out", "arrivals"],
}


@unspecialized("weights")
class Queries(NamedTuple):
    q: Any
    token_stride: Any
    head_stride: Any
    weights: Any
    weights_stride: Any


class Span(NamedTuple):
    token: Any  # the group's first, or the program's own
    table_row: Any
    first: Any
    end: Any


@triton.jit
def clear_arrivals(arrivals):
    """For the top-k kernel, which would otherwise need a launch to do it."""
    tl.store(arrivals + tl.program_id(0), 0, tl.program_id(1) == 0)


@triton.jit
def find_span(keys, tokens, min_keys, min_span, BLOCK_K: tl.constexpr, GROUP: tl.constexpr):
    """Whether the group shares it, and the span. It is empty where no token sees `min_keys`."""
    token = tl.program_id(0)
    leader = token - token % GROUP
    request, count = visible_keys(keys, token, True)
    shared, longest = request >= 0, count
    for member in tl.static_range(GROUP):
        other = leader + member
        its_request, its_count = visible_keys(keys, other, other < tokens)
        shared &= its_request == request
        longest = tl.maximum(longest, its_count)
    count = tl.where(shared, longest, count)
    pooled = tl.where(shared, GROUP, 1)
    splits = tl.num_programs(1) * pooled
    size = tl.cdiv(tl.maximum(tl.cdiv(count, splits), min_span), BLOCK_K) * BLOCK_K
    first = (tl.program_id(1) * pooled + token % pooled) * size
    end = tl.where(count >= min_keys, tl.minimum(first + size, count), 0)
    token = tl.where(shared, leader, token).to(tl.int64)
    return shared, Span(token, table_row_of(keys, request), first, end)
