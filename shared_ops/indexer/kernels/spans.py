"""Which keys a scoring program takes, on a grid of (tokens, splits).

Where GROUP neighbouring tokens belong to one request, their programs pool their splits, and each
scores its span for all of them: a tile of keys is then loaded once for the group.
"""

import triton
import triton.language as tl

from shared_ops.indexer.kernels.pages import visible_keys

# The scoring kernels' arguments that change with the batch, and so must not cause a compilation.
BY_BATCH = {
    "do_not_specialize": [
        "tokens", "requests", "capacity", "table_stride", "pages", "min_keys", "out_stride",
        "min_tiles",
    ],
    "do_not_specialize_on_alignment": ["weights", "table", "request_ids", "key_counts", "out"],
}  # fmt: skip


@triton.jit
def find_span(
    request_ids, key_counts, tokens, requests, capacity, min_keys, min_tiles,
    BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """(shared by the group?, its first token, the request, first key, end of the keys).

    The span is empty where no token sees `min_keys` keys.
    """
    token = tl.program_id(0)
    leader = token - token % GROUP
    request, count = visible_keys(request_ids, key_counts, token, True, requests, capacity)
    shared, longest = request >= 0, count
    for member in tl.static_range(GROUP):
        other = leader + member
        its_request, its_count = visible_keys(
            request_ids, key_counts, other, other < tokens, requests, capacity
        )
        shared &= its_request == request
        longest = tl.maximum(longest, its_count)
    count = tl.where(shared, longest, count)
    pooled = tl.where(shared, GROUP, 1)
    tiles = (count + BLOCK_K - 1) // BLOCK_K
    splits = tl.num_programs(1) * pooled
    span = tl.maximum((tiles + splits - 1) // splits, min_tiles) * BLOCK_K
    first = (tl.program_id(1) * pooled + token % pooled) * span
    end = tl.where(count >= min_keys, tl.minimum(first + span, count), 0)
    return shared, tl.where(shared, leader, token).to(tl.int64), request.to(tl.int64), first, end
