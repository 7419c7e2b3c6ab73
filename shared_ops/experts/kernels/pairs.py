"""Before and after the products: listing each expert's pairs, and summing each token's.

A pair is a token and one of its experts. Its number is `token · topk + choice`.
"""

import triton
import triton.language as tl

from shared_ops.runtime.triton_helpers import round_to


@triton.jit(do_not_specialize=("pairs",), do_not_specialize_on_alignment=("expert_ids",))
def group_pairs(expert_ids, order, counts, pairs, BLOCK: tl.constexpr):
    """A program counts one expert's pairs, and lists them after those of the lower experts."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    lower = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, pairs, BLOCK):
        ids = tl.load(expert_ids + first + lanes, first + lanes < pairs, other=-1)
        lower += ((ids >= 0) & (ids < expert)).to(tl.int32)
    start = tl.sum(lower)
    end = start
    for first in range(0, pairs, BLOCK):
        mine = tl.load(expert_ids + first + lanes, first + lanes < pairs, other=-1) == expert
        tl.store(order + end + tl.cumsum(mine.to(tl.int32), 0) - 1, first + lanes, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, end - start)


@triton.jit
def find_tile(
    counts, order, tile, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_P: tl.constexpr
):
    """The expert of a tile, which is past the last for a spare one; and its pairs, then −1."""
    experts = tl.arange(0, BLOCK_E)
    count = tl.load(counts + experts, experts < EXPERTS, other=0)
    tiles = (count + BLOCK_P - 1) // BLOCK_P
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    place = (tile - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_P + tl.arange(0, BLOCK_P)
    real = place < tl.sum(tl.where(experts == expert, count, 0))
    pair = tl.load(order + tl.sum(tl.where(earlier, count, 0)) + place, real, other=-1)
    return expert.to(tl.int64), pair.to(tl.int64)


@triton.jit(do_not_specialize_on_alignment=("expert_ids", "expert_weights"))
def sum_pairs(
    answers, expert_ids, expert_weights, out,
    EXPERTS: tl.constexpr, TOPK: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in range(TOPK):
        pair = token * TOPK + choice
        expert = tl.load(expert_ids + pair)
        served = (expert >= 0) & (expert < EXPERTS)
        weight = tl.load(expert_weights + pair, served, other=0.0).to(tl.float32)
        answer = tl.load(answers + pair * HIDDEN + column, served & (column < HIDDEN), other=0.0)
        total += tl.where(expert < EXPERTS, weight, float("nan")) * answer.to(tl.float32)
    tl.store(out + token * HIDDEN + column, round_to(total, out.dtype.element_ty), column < HIDDEN)
