"""Exact top-k, in passes over tiles, within one launch.

A program holds a tile of up to TILE scores in its registers and keeps the best k, in their original
order. That finishes a row that fits one tile. A longer row leaves k candidates for each tile, and
the next pass treats those as its row. The order never changes, so in every pass the earliest of
equal scores wins.
"""

import triton
import triton.language as tl

from shared_ops.indexer.kernels.pages import (
    is_present,
    load_key_count,
    load_page,
    table_row_of,
    visible_keys,
)
from shared_ops.indexer.kernels.threshold import find_threshold

_SAMPLES = tl.constexpr(256)
_BY_CALL = ["as_slots", "topk", "out_stride", "scratch_stride", "buffers_offset", "buffer_size"]


@triton.jit
def _count_bits(word):
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _pack(flags, mask_scratch):
    """[words, 32] booleans as [words] of bits.

    The sum leaves each word with eight threads, which would all repeat the work that follows. A
    trip through memory deals the words out.
    """
    bits = tl.full((32,), 1, tl.uint32) << tl.arange(0, 32).to(tl.uint32)
    words = mask_scratch + tl.arange(0, flags.shape[0])
    tl.store(words, tl.sum(tl.where(flags, bits[None, :], 0), 1))
    tl.debug_barrier()
    packed = tl.load(words)
    tl.debug_barrier()
    return packed


@triton.jit
def _lowest_bit(word):
    return word & ((word ^ 0xFFFFFFFF) + 1)


@triton.jit
def _first_bits(words, wanted):
    """The words with all but the first `wanted` of their set bits cleared."""
    sizes = _count_bits(words)
    quota = wanted - (tl.cumsum(sizes) - sizes)
    kept = tl.zeros_like(words)
    for taken in range(tl.max(tl.minimum(quota, sizes))):
        kept |= tl.where(taken < quota, _lowest_bit(words ^ kept), 0)
    return kept


@triton.jit
def _write_best(source, count, k, target, mask_scratch, SIZE: tl.constexpr):
    """Write where the best k of `count` scores stand, ascending. k < count ≤ SIZE."""
    starts = tl.arange(0, SIZE // 32) * 32
    offsets = starts[:, None] + tl.arange(0, 32)[None, :]
    padded = (count + 3) // 4 * 4  # so that whole 16-byte vectors are loaded
    padding = count + tl.arange(0, 4)
    tl.store(source + padding, float("-inf"), padding < padded)
    tl.debug_barrier()
    scores = tl.load(source + offsets, offsets < padded, float("-inf"))
    samples = tl.load(source + tl.arange(0, _SAMPLES) * count // _SAMPLES)
    low_score = tl.min(tl.where(samples > float("-inf"), samples, float("inf")))
    threshold, above = find_threshold(scores, count, k, low_score)

    chosen = _pack(scores > threshold, mask_scratch)
    if above < k:
        tied = tl.where(scores == scores, scores, float("-inf")) == threshold
        chosen |= _first_bits(_pack(tied, mask_scratch), k - above)
    sizes = _count_bits(chosen)
    place = tl.cumsum(sizes) - sizes
    for taken in range(tl.max(sizes)):
        bit = _lowest_bit(chosen)
        tl.store(target + place + taken, starts + _count_bits(bit - 1), taken < sizes)
        chosen ^= bit


@triton.jit
def _candidates_left(count, topk, TILE: tl.constexpr):
    return count // TILE * topk + tl.minimum(count % TILE, topk)


@triton.jit(do_not_specialize=_BY_CALL, do_not_specialize_on_alignment=["out"])
def topk_kernel(
    scratch, arrivals, out, keys, as_slots, topk,
    out_stride, scratch_stride, buffers_offset, buffer_size,
    PAGE: tl.constexpr, TILE: tl.constexpr, SMALL_TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid (tokens, programs that share a row's first pass). The last to finish makes the others.

    A row of `scratch` holds the scores, two buffers of candidates that the passes take in turns,
    two of their positions, and a bit for each score. `arrivals` has a zero for each token.
    """
    token = tl.program_id(0)
    if keys.table is None:
        count = load_key_count(keys, token, True)
    else:
        request, count = visible_keys(keys, token, True)
    tiles = tl.maximum(tl.cdiv(count, TILE), 1)
    row = scratch + token.to(tl.int64) * scratch_stride
    out += token.to(tl.int64) * out_stride
    positions_offset, mask_offset = 2 * buffer_size, buffers_offset + 4 * buffer_size
    source_offset, target_offset = 0, buffers_offset
    tile, programs = tl.program_id(1), tl.minimum(tl.num_programs(1), tiles)

    while tile < tiles:
        has_candidates, is_final = source_offset > 0, tiles == 1
        source = tl.multiple_of(row + source_offset + tile * TILE, 16)
        source_positions = (source + positions_offset).to(tl.pointer_type(tl.int32))
        size = tl.minimum(count - tile * TILE, TILE)
        kept_scores = row + target_offset + tile * topk
        kept_positions = (kept_scores + positions_offset).to(tl.pointer_type(tl.int32))
        target = out if is_final else kept_positions
        mask_scratch = (row + mask_offset + tile * (TILE // 32)).to(tl.pointer_type(tl.uint32))
        if size > SMALL_TILE:
            _write_best(source, size, topk, target, mask_scratch, TILE)
        elif size > topk:
            _write_best(source, size, topk, target, mask_scratch, SMALL_TILE)
        tl.debug_barrier()  # other threads read what those wrote

        for start in range(0, topk, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            filled = columns < tl.minimum(size, topk)
            index = tl.load(target + columns, filled & (size > topk), 0)
            index = tl.where(size > topk, index, columns)
            picked = tl.load(source_positions + index, filled & has_candidates, 0)
            picked = tl.where(has_candidates, picked, tile * TILE + index)
            if not is_final:
                tl.store(kept_scores + columns, tl.load(source + index, filled), filled)
            elif keys.table is not None:  # noqa: SIM102 (this test is made at compile time)
                if as_slots != 0:
                    page = load_page(table_row_of(keys, request), picked, filled, PAGE)
                    filled &= is_present(keys, page)
                    picked = page.to(tl.int32) * PAGE + picked % PAGE
            tl.debug_barrier()  # threads that hold the same column have all read it
            tl.store(target + columns, tl.where(filled, picked, -1), columns < topk)

        tile += programs
        if (tile >= tiles) & (tiles > 1):
            tl.debug_barrier()  # all threads have written their candidates
            is_last = programs == 1
            if programs > 1:
                is_last = tl.atomic_add(arrivals + token, 1) == programs - 1
            if is_last:
                count = _candidates_left(count, topk, TILE)
                tile, programs, tiles = 0, 1, tl.cdiv(count, TILE)
                source_offset = target_offset
                target_offset = 2 * buffers_offset + buffer_size - target_offset
