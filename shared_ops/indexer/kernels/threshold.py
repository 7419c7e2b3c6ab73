"""Finding the k-th highest score by radix select.

Scores are compared as ranks: integers in the order of float32. Each histogram of their next digit
narrows the range that holds the k-th, and the search ends once a bin's edge cuts off enough.
"""

import triton
import triton.language as tl

from shared_ops.indexer.kernels.tiles import first_marks, mark

_SIGN = tl.constexpr(-(1 << 31))
_LOWEST_RANK = tl.constexpr(-0x7F800000)  # of −inf
ALL_TIES = tl.constexpr(1 << 30)


@triton.jit
def _flip(bits):
    """Between a float's bits and its rank, in either direction. Both zeros have rank 0."""
    return tl.where(bits < 0, _SIGN - bits, bits)


@triton.jit
def ranks_of(scores, real):
    """NaN, and what is not `real`, count as −inf."""
    scores = tl.where(real & (scores == scores), scores, float("-inf"))
    return _flip(scores.to(tl.int32, bitcast=True))


@triton.jit
def score_below(rank):
    """The next lower float, or −inf."""
    return _flip(tl.maximum(rank, _LOWEST_RANK + 1) - 1).to(tl.float32, bitcast=True)


@triton.jit
def count_digits(ranks, high, shift, BITS: tl.constexpr):
    """A histogram of the ranks from `high` downwards, in bins of 2^shift.

    The last bin takes all the others, since a mask would cost a branch for each score. At worst
    that makes the search take another digit.
    """
    depths = (high - tl.reshape(ranks, (ranks.numel,))).to(tl.uint32, bitcast=True)
    digits = tl.minimum(depths >> shift.to(tl.uint32), (1 << BITS) - 1)
    return tl.histogram(digits.to(tl.int32), 1 << BITS)


@triton.jit
def find_threshold(COUNT_DIGITS: tl.constexpr, source, k, slack, BITS: tl.constexpr):
    """(threshold, ties): the best k are the ranks above it, and the first `ties` that equal it.

    With `ALL_TIES`, up to `slack` more may reach it. `source` holds at least k ranks, k < 2^16.
    """
    high = tl.full((), (1 << 31) - 1, tl.int32)
    shift = tl.full((), 32, tl.int32)
    too_many = shift > 0
    while too_many & (shift > 0):
        shift = tl.maximum(shift - BITS, 0)
        sizes = COUNT_DIGITS(source, high, shift, BITS)
        surplus = tl.cumsum(sizes) - k
        wanted = sizes - surplus
        # One bin holds the k-th, so one sum tells every thread all three facts about it.
        facts = (tl.arange(0, 1 << BITS) << 17) | ((surplus > slack).to(tl.int32) << 16) | wanted
        facts = tl.sum(tl.where((surplus >= 0) & (wanted > 0), facts, 0))
        k, too_many = facts & 0xFFFF, (facts >> 16) & 1 != 0
        high -= (facts >> 17) << shift
    return high - ((1 << shift) - 1), tl.where(too_many, k, ALL_TIES)


@triton.jit
def mark_best(ranks, threshold, ties):
    """Of a tile, the ranks above the threshold and the first `ties` that equal it."""
    marks = mark(ranks >= threshold)
    if ties != ALL_TIES:
        tied = mark(ranks == threshold)
        marks ^= tied ^ first_marks(tied, ties)
    return marks
