"""Finding the k-th highest of a tile of scores that sits in registers.

Each probe counts the scores above a trial threshold. The bracket is kept in the integer order of
float32, so bisection always ends on the exact value; interpolating the counts usually ends in about
seven probes, on a threshold that exactly k scores exceed.
"""

import triton
import triton.language as tl

_INTERPOLATED_PROBES = tl.constexpr(16)
_RANK_OF_INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def _flip(bits):
    """Between a float's bits and its rank among floats, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _value_of(rank):
    return _flip(rank).to(tl.float32, bitcast=True)


@triton.jit
def _log_odds(above, count):
    """Nearly linear in the threshold, for bell-shaped scores. A float's bits serve as its log."""
    return ((above + 0.5) / (count - above + 0.5)).to(tl.int32, bitcast=True)


@triton.jit
def find_threshold(scores, count, k, low_score):
    """(threshold, above): `above` ≤ k scores exceed it, and at least k − above equal it.

    `count` > k scores are real, and the rest −inf. NaN counts as −inf. `low_score` is any guess at
    a score that most exceed: it only steers the first probes.
    """
    target = _log_odds(k, count)
    low_rank = tl.full((), -_RANK_OF_INFINITY - 2, tl.int32)  # just under −inf
    high_rank = tl.full((), _RANK_OF_INFINITY, tl.int32)
    above_high = tl.full((), 0, tl.int32)
    low, low_error = low_score, (_log_odds(count - count // 512, count) - target).to(tl.float32)
    high, high_error = tl.max(scores), (_log_odds(0, count) - target).to(tl.float32)
    probes = 0
    was_low = probes < 0
    while (low_rank + 1 < high_rank) & (above_high != k):
        guess = low + (high - low) * (low_error / (low_error - high_error))
        rank = _flip(guess.to(tl.int32, bitcast=True))
        trusted = (probes < _INTERPOLATED_PROBES) & (rank > low_rank) & (rank < high_rank)
        middle = (low_rank >> 1) + (high_rank >> 1) + (low_rank & high_rank & 1)
        rank = tl.where(trusted, rank, middle)
        trial = _value_of(rank)
        above = tl.sum(tl.where(scores > trial, 1.0, 0.0)).to(tl.int32)
        error = (_log_odds(above, count) - target).to(tl.float32)
        is_low = above > k

        # Anderson and Björck's rule: an end that stays put twice running pulls less.
        damping = 1.0 - error / tl.where(is_low, low_error, high_error)
        damping = tl.where(damping > 0.0, damping, 0.5)
        damping = tl.where((is_low == was_low) & (probes > 0), damping, 1.0)
        low_error = tl.where(is_low, error, low_error * damping)
        high_error = tl.where(is_low, high_error * damping, error)
        low, high = tl.where(is_low, trial, low), tl.where(is_low, high, trial)
        low_rank, high_rank = tl.where(is_low, rank, low_rank), tl.where(is_low, high_rank, rank)
        above_high = tl.where(is_low, above_high, above)
        was_low = is_low
        probes += 1
    return _value_of(high_rank), above_high
