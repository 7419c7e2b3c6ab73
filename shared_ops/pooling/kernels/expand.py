"""Expanding chosen pools to their tokens' positions."""

import triton
import triton.language as tl


@triton.jit(
    do_not_specialize=("topk", "columns", "pools_stride"),
    do_not_specialize_on_alignment=("pools", "positions"),
)
def expand_pools(
    pools, positions, out, topk, columns, pools_stride, out_stride,
    RATIO: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + token).to(tl.int64)
    seen = tl.where((position >= 0) & (position >> 31 == 0), position + 1, 0)
    place = column - (seen % RATIO).to(tl.int32)  # negative within the open pool
    listed = (place >= 0) & (place // RATIO < topk)
    pool = tl.load(pools + token * pools_stride + place // RATIO, mask=listed, other=-1)
    closed = (pool >= 0) & (pool < seen // RATIO)
    chosen = tl.where(closed, pool * RATIO + place % RATIO, -1)
    result = tl.where(place < 0, (seen + place).to(tl.int32), chosen)
    tl.store(out + token * out_stride + column, result, mask=column < columns)
