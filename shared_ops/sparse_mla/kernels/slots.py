"""Looking request positions up in a block table."""

import triton
import triton.language as tl

_SIZES = ("topk", "requests", "pages", "table_stride", "ids_stride")


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=("block_table", "request_ids"))
def mla_positions_to_slots(
    positions, block_table, request_ids, out, topk, requests, pages,
    token_stride, column_stride, table_stride, entry_stride, ids_stride, out_stride,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    request = tl.load(request_ids + token * ids_stride).to(tl.int64)
    positions += token * token_stride + columns.to(tl.int64) * column_stride
    position = tl.load(positions, mask=columns < topk, other=-1)
    entry = (position // PAGE_SIZE).to(tl.int64)
    valid = (position >= 0) & (entry < pages) & (request >= 0) & (request < requests)
    page = tl.load(block_table + request * table_stride + entry * entry_stride, valid, other=-1)
    valid = (page >= 0) & (page <= (1 << 31) // PAGE_SIZE - 1)
    slots = tl.where(valid, page.to(tl.int32) * PAGE_SIZE + position % PAGE_SIZE, -1)
    tl.store(out + token * out_stride + columns, slots, mask=columns < topk)
