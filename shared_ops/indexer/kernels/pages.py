"""How a kernel finds a token's keys: the device side of `PagedKeys`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.runtime.launch import unspecialized


@unspecialized(
    "pages", "table", "table_stride", "requests", "request_ids", "key_counts", "capacity"
)
class KernelKeys(NamedTuple):
    """The index cache and each token's view of it, as one kernel argument.

    Where scores come without a cache, all before `key_counts` is None.
    """

    cache: Any
    page_stride: Any
    pages: Any
    table: Any
    table_stride: Any
    requests: Any
    request_ids: Any
    key_counts: Any
    capacity: Any  # the most keys that any token sees


@triton.jit
def load_key_count(keys, token, mask):
    count = tl.load(keys.key_counts + token, mask, 0)
    return tl.minimum(tl.maximum(count, 0), keys.capacity).to(tl.int32)


@triton.jit
def visible_keys(keys, token, mask):
    """Each token's request and how many keys it sees: -1 and 0 for padding."""
    request = tl.load(keys.request_ids + token, mask, -1)
    known = (request >= 0) & (request < keys.requests)
    count = load_key_count(keys, token, mask)
    return tl.where(known, request, -1).to(tl.int32), tl.where(known, count, 0)


@triton.jit
def table_row_of(keys, request):
    return keys.table + request.to(tl.int64) * keys.table_stride


@triton.jit
def load_page(table_row, positions, mask, PAGE: tl.constexpr):
    return tl.load(table_row + positions // PAGE, mask, -1)


@triton.jit
def is_present(keys, page):
    return (page >= 0) & (page < keys.pages)


@triton.jit
def page_address(keys, page):
    """Page 0 stands in for an absent one."""
    return keys.cache + tl.where(is_present(keys, page), page, 0).to(tl.int64) * keys.page_stride
