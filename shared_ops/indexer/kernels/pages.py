"""How a kernel finds a token's keys: the device side of `PagedKeys`."""

import triton
import triton.language as tl


@triton.jit
def load_key_count(key_counts, token, mask, capacity):
    count = tl.load(key_counts + token, mask, 0)
    return tl.minimum(tl.maximum(count, 0), capacity).to(tl.int32)


@triton.jit
def visible_keys(request_ids, key_counts, token, mask, requests, capacity):
    """Each token's request and how many keys it sees: -1 and 0 for padding."""
    request = tl.load(request_ids + token, mask, -1)
    known = (request >= 0) & (request < requests)
    count = load_key_count(key_counts, token, mask, capacity)
    return tl.where(known, request, -1).to(tl.int32), tl.where(known, count, 0)


@triton.jit
def load_page(table_row, positions, mask, PAGE: tl.constexpr):
    return tl.load(table_row + positions // PAGE, mask, -1)
