"""Sparse MLA in portable Triton: an online softmax over tiles of gathered rows.

A program takes one token, a block of heads and a range of columns. Each tile serves as both keys
and values. Where a format gives its scales apart, the values are multiplied without them, which is
exact, and the scales are applied to the logits and the weights in float32. The range may run on
into `extra`, a second cache.
"""

import triton
import triton.language as tl

from shared_ops.formats.addressing import is_valid, locate
from shared_ops.runtime.triton_helpers import LOG2_E, dot, round_to
from shared_ops.sparse_mla.kernels.common import (
    LATENT,
    ROPE,
    extra_columns,
    load_slots,
    program_place,
)
from shared_ops.sparse_mla.kernels.results import (
    LOWEST_LOGIT,
    finish_softmax,
    float16_bits,
    output_rows,
    scale_partial,
)

_SCAN = tl.constexpr(1024)
# A weight times a scale can be too small for float16, so it is carried this much larger.
_WEIGHT_BOOST = tl.constexpr(256.0)


@triton.jit
def _live_end(cache, columns):
    """One past the last valid column. Short requests end in a long run of −1."""
    last = tl.full([_SCAN], 0, tl.int32)
    for first in tl.range(columns.start, columns.end, _SCAN, num_stages=1):
        scanned = first + tl.arange(0, _SCAN)
        last = tl.where(is_valid(cache, load_slots(columns, scanned)), scanned + 1, last)
    return tl.max(last)


@triton.jit
def _attend(cache, columns, q, sm_scale, sums, top, total, BLOCK_N: tl.constexpr):
    """Adds a range of one cache's columns to the softmax. Also returns whether any was valid."""
    TILES: tl.constexpr = len(sums)
    BLOCK_H: tl.constexpr = top.shape[0]
    TILE_WIDTH: tl.constexpr = LATENT // TILES
    HAS_SCALES: tl.constexpr = cache.format.load_scales is not None
    dtype: tl.constexpr = q[0].dtype
    next_slots = load_slots(columns, columns.start + tl.arange(0, BLOCK_N))
    end = _live_end(cache, columns)
    for first in range(columns.start, end, BLOCK_N):
        rows = locate(cache, next_slots)
        next_slots = load_slots(columns, first + BLOCK_N + tl.arange(0, BLOCK_N))

        logits = tl.zeros([BLOCK_H, BLOCK_N], tl.float32)
        values, scales = (), ()
        for tile in tl.static_range(TILES):
            values += (cache.format.load_values(cache, rows, tile * TILE_WIDTH, TILE_WIDTH, dtype),)
            if HAS_SCALES:
                scales += (cache.format.load_scales(cache, rows, tile * TILE_WIDTH)[None, :],)
                logits += dot(q[tile], tl.trans(values[tile])) * scales[tile]
            else:
                logits = dot(q[tile], tl.trans(values[tile]), logits)
        if len(q) > TILES:
            rope = cache.format.load_values(cache, rows, LATENT, ROPE, dtype)
            logits = dot(q[TILES], tl.trans(rope), logits)

        logits = tl.where(rows.valid[None, :], logits * (sm_scale * LOG2_E), -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        decay = tl.exp2(top - new_top)
        weights = tl.exp2(logits - new_top[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
        new_sums = ()
        for tile in tl.static_range(TILES):
            scaled = weights * (scales[tile] * _WEIGHT_BOOST) if HAS_SCALES else weights
            new_sums += (dot(round_to(scaled, dtype), values[tile], sums[tile] * decay[:, None]),)
        sums = new_sums
    return sums, top, total, end > 0


@triton.jit
def _store_outputs(results, token, head, sums, factor, SCALED: tl.constexpr, D_V: tl.constexpr):
    dtype: tl.constexpr = results.out.dtype.element_ty
    WIDTH: tl.constexpr = LATENT // len(sums)
    PER_HALF: tl.constexpr = len(sums) // 2
    rows = output_rows(results, token, head)[:, None]
    for tile in tl.static_range(len(sums)):
        dims = tile * WIDTH + tl.arange(0, WIDTH)[None, :]
        if SCALED and tl.num_programs(1) > 1:
            peaks = tl.abs(sums[tile])
            for other in tl.static_range(1, PER_HALF):
                peaks = tl.maximum(peaks, tl.abs(sums[tile ^ other]))
            unit = scale_partial(results, token, head, tl.max(peaks, 1), factor, tile // PER_HALF)
            result = float16_bits(sums[tile] * unit[:, None], dtype)
        else:
            result = round_to(sums[tile] * factor[:, None], dtype)
        tl.store(rows + dims, result, mask=(head < results.heads)[:, None] & (dims < D_V))


@triton.jit(do_not_specialize=["split_size"])
def sparse_mla_portable(
    queries, cache, results, sm_scale, split_size, extra,
    HAS_EXTRA: tl.constexpr, HAS_ROPE: tl.constexpr, SCALED: tl.constexpr, D_V: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = LATENT // TILE_WIDTH
    token, first_head, columns = program_place(cache, results.heads, split_size, BLOCK_H)
    head = first_head + tl.arange(0, BLOCK_H)
    is_head = (head < results.heads)[:, None]

    q_rows = queries.q + token * queries.token_stride
    q_rows += head[:, None].to(tl.int64) * queries.head_stride
    q, sums = (), ()  # [BLOCK_H, TILE_WIDTH] for each tile, and for q any rope last
    for tile in tl.static_range(TILES):
        dims = tl.arange(0, TILE_WIDTH)[None, :]
        q += (tl.load(q_rows + tile * TILE_WIDTH + dims, mask=is_head, other=0.0),)
        sums += (tl.zeros([BLOCK_H, TILE_WIDTH], tl.float32),)
    if HAS_ROPE:
        q += (tl.load(q_rows + LATENT + tl.arange(0, ROPE)[None, :], mask=is_head, other=0.0),)
    top = tl.full([BLOCK_H], LOWEST_LOGIT, tl.float32)
    total = tl.zeros([BLOCK_H], tl.float32)

    sums, top, total, has_rows = _attend(cache, columns, q, sm_scale, sums, top, total, BLOCK_N)
    if HAS_EXTRA:  # Triton 3.6 cannot compare this tuple with None
        more = extra_columns(cache, extra, token, split_size)
        sums, top, total, has_more = _attend(extra, more, q, sm_scale, sums, top, total, BLOCK_N)
        has_rows |= has_more

    factor = finish_softmax(results, token, head, top, total, has_rows)
    if cache.format.load_scales is not None:
        factor /= _WEIGHT_BOOST
    _store_outputs(results, token, head, sums, factor, SCALED, D_V)
