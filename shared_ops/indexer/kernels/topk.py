"""Exact top-k in one launch.

A program holds a tile of scores in its registers and writes out the best k in their original order,
so the earliest of equal scores wins. It can also hold two tiles of a row. A longer row is first
narrowed to a tile of candidates.
"""

import triton
import triton.language as tl

from shared_ops.indexer.kernels.candidates import Row, list_best, list_likely
from shared_ops.indexer.kernels.pages import (
    is_present,
    load_key_count,
    load_page,
    table_row_of,
    visible_keys,
)
from shared_ops.indexer.kernels.threshold import count_digits, find_threshold, mark_best, ranks_of
from shared_ops.indexer.kernels.tiles import count_marks, load_runs, store_marked, within

_BY_CALL = ["as_slots", "topk", "longest_held", "out_stride"]


@triton.jit
def _padded(sizes, RUN: tl.constexpr):
    return tl.cdiv(sizes, RUN) * RUN


@triton.jit
def _find_runs(columns, sizes, list_stride, RUN: tl.constexpr):
    """Each column's place in the lists, were they padded and joined, and what its list has left."""
    ends = tl.cumsum(_padded(sizes, RUN))
    earlier = ends[:, None] <= columns[None, :]
    part = tl.minimum(tl.sum(earlier.to(tl.int32), 0), sizes.shape[0] - 1)
    first = tl.gather(ends - _padded(sizes, RUN), part, 0)
    return part * list_stride + columns - first, tl.gather(sizes, part, 0) + first - columns


@triton.jit
def _write_best(
    row, sizes, list_stride, k, out,
    TILE: tl.constexpr, BITS: tl.constexpr, THREADS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The positions of the best k candidates, or of a row that is held whole."""
    starts = tl.arange(0, THREADS) * WIDTH
    lengths, source = row.count - starts, row.scores
    positions = starts[:, None] + tl.arange(0, WIDTH)[None, :]
    if THREADS * WIDTH <= TILE:  # noqa: SIM102 (this test is made at compile time)
        if row.count > TILE:
            starts, lengths = _find_runs(starts, sizes, list_stride, TILE // THREADS)
            source = row.listed_scores
            positions = load_runs(row.listed_positions, starts, lengths, WIDTH)
    ranks = ranks_of(load_runs(source, starts, lengths, WIDTH), within(lengths, WIDTH))
    threshold, ties = find_threshold(count_digits, ranks, k, 0, BITS)
    marks = mark_best(ranks, threshold, ties)
    store_marked(out, count_marks(marks)[1], positions, marks)


@triton.jit
def _finish(out, count, k, keys, request, as_slots, PAGE: tl.constexpr, BLOCK: tl.constexpr):
    """Pick all of a row of k keys or fewer, and turn positions into slots if asked."""
    tl.debug_barrier()  # other threads wrote the positions
    for first in range(0, k, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        filled = columns < tl.minimum(count, k)
        picked = tl.load(out + columns, columns < tl.where(count > k, k, 0), columns)
        if keys.table is not None:  # noqa: SIM102 (this test is made at compile time)
            if as_slots != 0:
                page = load_page(table_row_of(keys, request), picked, filled, PAGE)
                filled &= is_present(keys, page)
                picked = page.to(tl.int32) * PAGE + picked % PAGE
        tl.store(out + columns, tl.where(filled, picked, -1), columns < k)


@triton.jit(do_not_specialize=_BY_CALL, do_not_specialize_on_alignment=["out"])
def topk_kernel(
    scratch, arrivals, out, keys, as_slots, topk, longest_held,
    out_stride, scratch_stride, lists_offset, lists_size,
    PAGE: tl.constexpr, TILE: tl.constexpr, BITS: tl.constexpr, THREADS: tl.constexpr,
    STEP: tl.constexpr, PARTS: tl.constexpr, MOST_HELD: tl.constexpr,
):  # fmt: skip
    """Grid (tokens, up to PARTS programs that list a row's candidates). The last to finish picks.

    A row of `scratch` holds the scores, then from `lists_offset` the candidates' scores, their
    positions, and each list's size. `arrivals` has a zero for each token. A row of up to
    `longest_held` scores, which is TILE or MOST_HELD, needs no candidates.
    """
    token, part = tl.program_id(0), tl.program_id(1)
    if keys.table is None:
        request, count = 0, load_key_count(keys, token, True)
    else:
        request, count = visible_keys(keys, token, True)
    scores = scratch + token.to(tl.int64) * scratch_stride
    listed_positions = (scores + lists_offset + lists_size).to(tl.pointer_type(tl.int32))
    row = Row(scores, count, scores + lists_offset, listed_positions)
    out += token.to(tl.int64) * out_stride
    share = tl.maximum(tl.cdiv(count, tl.num_programs(1) * STEP), 1) * STEP
    narrowed = count > longest_held
    parts = tl.where(narrowed, tl.cdiv(count, share), 1)
    list_stride = tl.minimum(share, TILE)

    RUN: tl.constexpr = TILE // THREADS
    lists = tl.arange(0, PARTS)
    sizes, columns, picks = tl.zeros_like(lists), count, part < parts
    if picks & narrowed:
        end = tl.minimum((part + 1) * share, count)
        size = list_likely(
            row, topk, part * share, end, part * list_stride, TILE, BITS, THREADS, STEP // THREADS
        )
        tl.store(listed_positions + lists_size + part, size)
        tl.debug_barrier()  # all threads have written their candidates
        if parts > 1:
            picks = tl.atomic_add(arrivals + token, 1) == parts - 1
        if picks:
            sizes = tl.load(listed_positions + lists_size + lists, lists < parts, 0)
            columns = tl.sum(_padded(sizes, RUN))
            if (tl.sum(sizes) < topk) | (columns > TILE):
                list_best(row, topk, BITS, THREADS, STEP // THREADS)
                sizes, columns = tl.where(lists == 0, topk, 0), topk
                tl.debug_barrier()  # other threads read the list

    if picks:
        if MOST_HELD > TILE and columns > TILE:
            _write_best(row, sizes, list_stride, topk, out, TILE, BITS, THREADS, RUN * 2)
        elif columns > TILE // 2:
            _write_best(row, sizes, list_stride, topk, out, TILE, BITS, THREADS, RUN)
        elif count > topk:
            _write_best(row, sizes, list_stride, topk, out, TILE, BITS, THREADS, RUN // 2)
        if (count <= topk) | (as_slots != 0):
            _finish(out, count, topk, keys, request, as_slots, PAGE, TILE // 4)
