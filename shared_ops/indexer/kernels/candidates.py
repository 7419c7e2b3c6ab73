"""Narrowing a long row of scores to candidates: a tile or less, which includes its best k.

A sample gives a threshold that somewhat more than k scores exceed. Each of the row's programs lists
those of its share, in order. If the lists come out too short or too long, one program searches the
whole row for the exact threshold, so the sample only ever decides the time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.indexer.kernels.threshold import (
    ALL_TIES,
    count_digits,
    find_threshold,
    mark_best,
    ranks_of,
    score_below,
)
from shared_ops.indexer.kernels.tiles import count_marks, load_runs, mark, store_marked, within

_SAMPLED = tl.constexpr(16)  # one vector of four scores in so many
_LOADS_IN_FLIGHT = tl.constexpr(4)


class Row(NamedTuple):
    """One token's scratch memory."""

    scores: Any
    count: Any
    listed_scores: Any
    listed_positions: Any


@triton.jit
def guess_threshold(row, k, TILE: tl.constexpr, BITS: tl.constexpr):
    """A score that about k + TILE / 7 exceed. For independent scores, 5σ more than k.

    Each cell keeps the highest of its samples. Few cells get two that are high enough to matter.
    """
    vectors = tl.arange(0, TILE // 16)[:, None]
    STEP: tl.constexpr = TILE // 4 * _SAMPLED
    # Staggered, so that scores with a period are still sampled fairly.
    starts = (vectors * _SAMPLED + vectors * 7 % _SAMPLED) * 4
    cells = tl.full((TILE // 16, 4), float("-inf"), tl.float32)
    for first in range(0, row.count, _LOADS_IN_FLIGHT * STEP):
        for load in tl.static_range(_LOADS_IN_FLIGHT):
            start = first + load * STEP + starts
            sources = row.scores + (start + tl.arange(0, 4)[None, :])
            samples = tl.load(sources, start + 4 <= row.count, float("-inf"))
            cells = tl.where(samples > cells, samples, cells)
    wanted = (k + TILE // 7) // _SAMPLED
    threshold, _ = find_threshold(count_digits, ranks_of(cells, True), wanted, wanted // 16, BITS)
    return score_below(threshold)


@triton.jit
def _append(row, place, limit, scores, starts, marks):
    """List a tile's marked scores from `place`, or some of them if they would pass `limit`."""
    sizes, earlier = count_marks(marks)
    places = place + earlier
    marks = tl.where(places + sizes <= limit, marks, 0)
    positions = starts[:, None] + tl.arange(0, scores.shape[1])[None, :]
    store_marked(row.listed_scores, places, scores, marks)
    store_marked(row.listed_positions, places, positions, marks)
    return place + tl.sum(sizes)


@triton.jit
def list_likely(
    row, k, first, end, place,
    TILE: tl.constexpr, BITS: tl.constexpr, THREADS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """How many scores from `first` to `end` exceed the guess. A tile or less is listed in full."""
    starts = first + tl.arange(0, THREADS) * WIDTH
    following = load_runs(row.scores, starts, end - starts, WIDTH)
    guess = guess_threshold(row, k, TILE, BITS)
    filled = place
    for _ in range(first, end, THREADS * WIDTH):
        scores, ahead = following, starts + THREADS * WIDTH
        following = load_runs(row.scores, ahead, end - ahead, WIDTH)
        marks = mark((scores > guess) & within(end - starts, WIDTH))
        filled = _append(row, filled, place + TILE, scores, starts, marks)
        starts = ahead
    return filled - place


@triton.jit
def _count_digits_in_row(source, high, shift, BITS: tl.constexpr):
    row, offsets = source
    sizes = tl.zeros((1 << BITS,), tl.int32)
    for first in range(0, row.count, offsets.shape[0]):
        positions = first + offsets
        scores = tl.load(row.scores + positions, positions < (row.count + 3) // 4 * 4)
        sizes += count_digits(ranks_of(scores, positions < row.count), high, shift, BITS)
    return sizes


@triton.jit
def list_best(row, k, BITS: tl.constexpr, THREADS: tl.constexpr, WIDTH: tl.constexpr):
    """List exactly the best k, whatever the scores. It reads the row once for each digit."""
    source = (row, tl.arange(0, THREADS * WIDTH))
    threshold, ties = find_threshold(_count_digits_in_row, source, k, 0, BITS)
    filled = 0
    for first in range(0, row.count, THREADS * WIDTH):
        starts = first + tl.arange(0, THREADS) * WIDTH
        scores = load_runs(row.scores, starts, row.count - starts, WIDTH)
        ranks = ranks_of(scores, within(row.count - starts, WIDTH))
        filled = _append(row, filled, k, scores, starts, mark_best(ranks, threshold, ties))
        if ties != ALL_TIES:
            ties -= tl.sum((ranks == threshold).to(tl.int32))
