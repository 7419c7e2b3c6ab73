"""Encoder attention in portable Triton: FlashAttention's online softmax, over packed segments.

Each segment is cut into tiles of BLOCK_Q queries from its own start, and a program owns one head of
one tile. Segment i numbers its tiles from `offsets[i] // BLOCK_Q + i`, which leaves at most one
program idle. So the grid follows the counts of tokens and segments alone, and no length has to
reach the host. A program that looped over several segments' tiles would spill registers.

Tiles are powers of two wide, so a head of D columns is held as two, MAIN and REST wide: 64 + 16
for 72 or 80, where one would be 128.

bfloat16 weights have float32's range, so they need no running maximum to stay finite. With
FIXED_PEAK, a row's peak is that of its first keys, which spares the loop a quarter of its
instructions. A tile in which a later logit is some 40 higher, or a weighted sum of values is not
finite, is done again with a running peak.

With a window, a tile of queries loads only the keys that some of them see, and masks the rest.
"""

import triton
import triton.language as tl

from shared_ops.encoder.kernels.common import (
    LOWEST_PEAK,
    UNSPECIALIZED,
    clamped_offset,
    either_malformed,
    fill_with_nan,
    softmax_inverse,
    window_keys,
    within_window,
)
from shared_ops.runtime.triton_helpers import LOG2_E, dot, round_to

_LARGEST_TOTAL = tl.constexpr(2.0**60)


@triton.jit
def _segment_of(tile, offsets_ptr, segments, BLOCK_Q: tl.constexpr):
    """The last segment whose tiles start at or before `tile`.

    The search is scalar, so that the addresses that follow from it stay in uniform registers.
    """
    low, high = tl.full((), 0, tl.int32), segments
    while low < high:
        middle = (low + high + 1) // 2
        begun = tl.load(offsets_ptr + middle) // BLOCK_Q + middle <= tile
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle - 1)
    return low


@triton.jit
def _load(ptr, stride, rows, ROWS: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, D):
    """Columns FIRST to FIRST + WIDTH of `rows` rows, zero-filled to [ROWS, WIDTH]."""
    row, column = tl.arange(0, ROWS)[:, None], FIRST + tl.arange(0, WIDTH)[None, :]
    return tl.load(ptr + (row * stride + column), mask=(row < rows) & (column < D), other=0.0)


@triton.jit
def _store(ptr, stride, rows, tile, FIRST: tl.constexpr, D):
    row = tl.arange(0, tile.shape[0])[:, None]
    column = FIRST + tl.arange(0, tile.shape[1])[None, :]
    mask = (row < rows) & (column < D)
    tl.store(ptr + (row * stride + column), round_to(tile, ptr.dtype.element_ty), mask=mask)


@triton.jit
def _load_heads(ptr, stride, rows, ROWS: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, D):
    """The main and the remaining columns. Without any of the latter, the former twice."""
    main = _load(ptr, stride, rows, ROWS, 0, MAIN, D)
    rest = _load(ptr, stride, rows, ROWS, MAIN, REST, D) if REST else main
    return main, rest


@triton.jit
def _logits(q, k, REST: tl.constexpr):
    logits = dot(q[0], k[0].T)
    if REST:
        logits = dot(q[1], k[1].T, logits)
    return logits  # [BLOCK_Q, BLOCK_K], unscaled


@triton.jit
def _attend_tile(
    q_ptr, k_ptr, v_ptr, out_ptr, q_stride, k_stride, v_stride, out_stride, queries, keys, scale,
    left, right, sink_ptr, D: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, FIXED_PEAK: tl.constexpr,
):  # fmt: skip
    """Up to BLOCK_Q queries over their segment's keys. Returns each row's sum of weights.

    `queries` counts to the segment's end. With FIXED_PEAK, a row that overflowed gets NaN.
    """
    dtype: tl.constexpr = q_ptr.dtype.element_ty
    q = _load_heads(q_ptr, q_stride, queries, BLOCK_Q, MAIN, REST, D)
    row, column = tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_K)[None, :]
    if left is not None:
        skipped, keys, origin = window_keys(queries, keys, left, right, BLOCK_Q)
        k_ptr += skipped.to(tl.int64) * k_stride
        v_ptr += skipped.to(tl.int64) * v_stride

    # The ragged tile of keys goes first. That leaves the loop without masks, and is all that a
    # short segment needs.
    ragged = keys - tl.maximum(keys - 1, 0) // BLOCK_K * BLOCK_K
    k = _load_heads(k_ptr, k_stride, ragged, BLOCK_K, MAIN, REST, D)
    v = _load_heads(v_ptr, v_stride, ragged, BLOCK_K, MAIN, REST, D)
    logits = _logits(q, k, REST)
    logits = tl.where(column < ragged, logits, -float("inf"))
    if left is None:
        peak = tl.where(keys > 0, tl.max(logits, 1) * scale, 0.0)  # [BLOCK_Q], in base 2
    else:
        logits = within_window(logits, row[:, None], column, origin, left + right)
        peak = tl.maximum(tl.max(logits, 1) * scale, LOWEST_PEAK)
    weights = tl.exp2(logits * scale - peak[:, None])
    total = tl.sum(weights, 1)
    weights = round_to(weights, dtype)
    sum_main = dot(weights, v[0])  # [BLOCK_Q, MAIN]
    if REST:
        sum_rest = dot(weights, v[1])

    for first in range(ragged, keys, BLOCK_K):
        key_row = tl.cast(first, tl.int64)
        # K and V load together, so that no tile's shared memory is reused for another width:
        # ptxas 12.8 miscompiles that on sm90.
        k_tile = _load_heads(k_ptr + key_row * k_stride, k_stride, BLOCK_K, BLOCK_K, MAIN, REST, D)
        v_tile = _load_heads(v_ptr + key_row * v_stride, v_stride, BLOCK_K, BLOCK_K, MAIN, REST, D)
        logits = _logits(q, k_tile, REST)
        if left is not None:
            logits = within_window(logits, row[:, None], column, origin - first, left + right)
        if not FIXED_PEAK:
            new_peak = tl.maximum(peak, tl.max(logits, 1) * scale)
            decay = tl.exp2(peak - new_peak)
            peak = new_peak
            total *= decay
            sum_main *= decay[:, None]
            if REST:
                sum_rest *= decay[:, None]
        exponentials = tl.exp2(logits * scale - peak[:, None])
        total += tl.sum(exponentials, 1)
        weights = round_to(exponentials, dtype)
        sum_main = dot(weights, v_tile[0], sum_main)
        if REST:
            sum_rest = dot(weights, v_tile[1], sum_rest)

    has_keys = keys > 0
    if left is not None:
        has_keys &= origin + row + left + right >= 0
    inverse = softmax_inverse(total, peak, has_keys, sink_ptr)[:, None]
    _store(out_ptr, out_stride, queries, sum_main * inverse, 0, D)
    if REST:
        _store(out_ptr, out_stride, queries, sum_rest * inverse, MAIN, D)
    if FIXED_PEAK:
        total += tl.sum(sum_main * 0.0, 1)
        if REST:
            total += tl.sum(sum_rest * 0.0, 1)
    return total


@triton.jit(**UNSPECIALIZED)
def encoder_attend(
    q_ptr, k_ptr, v_ptr, out_ptr, q_offsets_ptr, k_offsets_ptr, segments, queries, keys,
    q_batch_stride: tl.int64, q_row_stride, q_head_stride: tl.int64,
    k_batch_stride: tl.int64, k_row_stride, k_head_stride: tl.int64,
    v_batch_stride: tl.int64, v_row_stride, v_head_stride: tl.int64,
    scale, left, right, sinks_ptr, HEADS: tl.constexpr, GROUP: tl.constexpr, UNIT: tl.constexpr,
    D: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, FIXED_PEAK: tl.constexpr,
):  # fmt: skip
    """Strides count UNIT elements. Without offsets, each batch entry is one segment.

    `left` and `right` are None without a window, as `sinks_ptr` is without sinks.
    """
    head, tile = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    scale *= LOG2_E
    q_ptr += head * q_head_stride * UNIT
    k_ptr += head // GROUP * k_head_stride * UNIT
    v_ptr += head // GROUP * v_head_stride * UNIT
    out_ptr += head * D
    if sinks_ptr is not None:
        sinks_ptr += head
    q_stride, k_stride, v_stride = q_row_stride * UNIT, k_row_stride * UNIT, v_row_stride * UNIT
    out_stride: tl.constexpr = HEADS * D

    if q_offsets_ptr is None:
        tiles = tl.cdiv(queries, BLOCK_Q)
        entry, tile = (tile // tiles).to(tl.int64), tile % tiles
        q_ptr += entry * q_batch_stride * UNIT
        k_ptr += entry * k_batch_stride * UNIT
        v_ptr += entry * v_batch_stride * UNIT
        out_ptr += entry * queries * out_stride
        start, end = 0, queries
    else:
        # The rows past the last offset are one more segment, without keys.
        segment = _segment_of(tile, q_offsets_ptr, segments, BLOCK_Q)
        following = tl.minimum(segment + 1, segments)
        start = clamped_offset(q_offsets_ptr, segment, queries)
        end = clamped_offset(q_offsets_ptr, following, queries)
        end = tl.where(segment < segments, end, queries)
        tile -= start // BLOCK_Q + segment
        key_start = clamped_offset(k_offsets_ptr, segment, keys)
        keys = tl.maximum(clamped_offset(k_offsets_ptr, following, keys) - key_start, 0)
        k_ptr += key_start.to(tl.int64) * k_stride
        v_ptr += key_start.to(tl.int64) * v_stride

    if (tile >= 0) & (tile < tl.cdiv(end - start, BLOCK_Q)):
        row = start + tile * BLOCK_Q
        q_ptr += row.to(tl.int64) * q_stride
        out_ptr += row.to(tl.int64) * out_stride
        total = _attend_tile(
            q_ptr, k_ptr, v_ptr, out_ptr, q_stride, k_stride, v_stride, out_stride, end - row, keys,
            scale, left, right, sinks_ptr, D, MAIN, REST, BLOCK_Q, BLOCK_K, FIXED_PEAK,
        )  # fmt: skip
        if FIXED_PEAK and tl.max(tl.where(total <= _LARGEST_TOTAL, 0, 1)) > 0:
            # With the same tiles, the compiler would spill their addresses to keep them for this.
            _attend_tile(
                q_ptr, k_ptr, v_ptr, out_ptr, q_stride, k_stride, v_stride, out_stride, end - row,
                keys, scale, left, right, sinks_ptr, D, MAIN, REST, BLOCK_Q, BLOCK_K // 2, False,
            )  # fmt: skip


@triton.jit(**UNSPECIALIZED)
def mark_malformed(
    out_ptr, out_size: tl.int64, q_offsets_ptr, k_offsets_ptr, segments, queries, keys
):
    """One program, after `encoder_attend`, whose programs are too many to read all the offsets."""
    lanes = tl.arange(0, 1024)
    if either_malformed(q_offsets_ptr, k_offsets_ptr, segments, queries, keys, lanes):
        fill_with_nan(out_ptr, out_size, lanes)
