"""Sparse MLA in portable Triton: an online softmax over tiles of gathered rows.

A program takes one token, a block of heads and a range of columns. Each tile serves as both keys
and values. Where a format gives its scales apart, the values are multiplied without them, which is
exact, and the scales are applied to the logits and the weights in float32. The range may run on
into `extra`, a second cache.

e4m3 values stay in shared memory as pairs, which tensor cores can load either way round, and each
product decodes them in its registers. Even and odd values then take a product each. As keys they
are float16 whatever the queries' dtype, because a NaN byte then overflows, and so spoils its logit.
"""

import triton
import triton.language as tl

from shared_ops.formats.addressing import is_valid, locate
from shared_ops.runtime.e4m3 import (
    KEY_GAIN,
    decode_e4m3_keys,
    decode_finite_e4m3,
    power_of_two_scale,
)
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


@triton.constexpr_function
def _weight_boost(dtype: tl.dtype) -> float:
    """A weight times a scale can be too small for float16, so it is carried this much larger."""
    return 128.0 if dtype == tl.float16 else 1.0


@triton.jit
def _live_end(cache, columns):
    """One past the last valid column. Short requests end in a long run of −1."""
    last = tl.full([_SCAN], 0, tl.int32)
    for first in tl.range(columns.start, columns.end, _SCAN, num_stages=1):
        scanned = first + tl.arange(0, _SCAN)
        last = tl.where(is_valid(cache, load_slots(columns, scanned)), scanned + 1, last)
    return tl.max(last)


@triton.jit
def _float16_unit(tiles):
    """For each head, the power of two in which its queries fill float16's range."""
    unit = tl.full([tiles[0].shape[0]], 1.0, tl.float32)
    if tiles[0].dtype != tl.float16:
        peaks = tl.abs(tiles[0].to(tl.float32))
        for tile in tl.static_range(1, len(tiles)):
            peaks = tl.maximum(peaks, tl.abs(tiles[tile].to(tl.float32)))
        unit = power_of_two_scale(tl.max(peaks, 1) * (1 / 128))  # 128 × 448 is within that range
    return unit


@triton.jit
def _like_tile(q, unit, cache, FIRST: tl.constexpr):
    """The queries' columns from FIRST on: whole or, for e4m3, the even and the odd in `unit`s."""
    no_rows = locate(cache, tl.full([16], -1, tl.int32))  # only the tile's type is used
    if cache.format.load_values(cache, no_rows, FIRST, q.shape[1], q.dtype).dtype == tl.uint16:
        q = (q.to(tl.float32) * (1 / unit)[:, None]).to(tl.float16)
        parts = tl.split(q.reshape(q.shape[0], q.shape[1] // 2, 2))
    else:
        parts = (q,)
    return parts


@triton.jit
def _e4m3_logits(q, tile):
    even, odd = decode_e4m3_keys(tile)
    return dot(q[1], tl.trans(odd), dot(q[0], tl.trans(even)))


@triton.jit
def _add_values(sums, decay, weights, tile):
    # A thread holds neighbouring rows here. Joining those into words makes Triton drop the swizzle.
    values = decode_finite_e4m3(tile, weights.dtype) if tile.dtype == tl.uint16 else (tile,)
    new_sums = ()
    for part in tl.static_range(len(values)):
        new_sums += (dot(weights, values[part], sums[part] * decay[:, None]),)
    return new_sums


@triton.jit
def _attend(
    cache, columns, q, unit, sm_scale, sums, top, total,
    dtype: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Adds a range of one cache's columns to the softmax. Also returns whether any was valid."""
    TILES: tl.constexpr = len(sums)
    BLOCK_H: tl.constexpr = top.shape[0]
    TILE_WIDTH: tl.constexpr = LATENT // TILES
    HAS_SCALES: tl.constexpr = cache.format.load_scales is not None
    next_slots = load_slots(columns, columns.start + tl.arange(0, BLOCK_N))
    end = _live_end(cache, columns)
    for first in range(columns.start, end, BLOCK_N):
        rows = locate(cache, next_slots)
        next_slots = load_slots(columns, first + BLOCK_N + tl.arange(0, BLOCK_N))

        logits = tl.zeros([BLOCK_H, BLOCK_N], tl.float32)
        tiles, scales, in_units = (), (), logits
        for tile in tl.static_range(TILES):
            tiles += (cache.format.load_values(cache, rows, tile * TILE_WIDTH, TILE_WIDTH, dtype),)
            if HAS_SCALES:
                scales += (cache.format.load_scales(cache, rows, tile * TILE_WIDTH)[None, :],)
            if tiles[tile].dtype == tl.uint16:
                in_units += _e4m3_logits(q[tile], tiles[tile]) * scales[tile]
            elif HAS_SCALES:
                logits += dot(q[tile][0], tl.trans(tiles[tile])) * scales[tile]
            else:
                logits = dot(q[tile][0], tl.trans(tiles[tile]), logits)
        if HAS_SCALES:
            # An infinity becomes NaN: a logit of −inf would drop its row in silence.
            logits = tl.fma(in_units, 0.0, logits)
            logits = tl.fma(in_units, (unit * (1 / KEY_GAIN))[:, None], logits)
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
            scaled = weights * (scales[tile] * _weight_boost(dtype)) if HAS_SCALES else weights
            new_sums += (_add_values(sums[tile], decay, round_to(scaled, dtype), tiles[tile]),)
        sums = new_sums
    return sums, top, total, end > 0


@triton.jit
def _joined(parts):
    """A tile's sums, with the columns in order."""
    return parts[0] if len(parts) == 1 else tl.interleave(parts[0], parts[1])


@triton.jit
def _store_tile(results, token, head, TILE: tl.constexpr, values, D_V: tl.constexpr):
    dims = TILE * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    rows = output_rows(results, token, head)[:, None]
    tl.store(rows + dims, values, mask=(head < results.heads)[:, None] & (dims < D_V))


@triton.jit
def _store_outputs(results, token, head, sums, factor, SCALED: tl.constexpr, D_V: tl.constexpr):
    dtype: tl.constexpr = results.out.dtype.element_ty
    PER_HALF: tl.constexpr = len(sums) // 2
    if SCALED and tl.num_programs(1) > 1:
        for half in tl.static_range(2):
            peaks = tl.abs(sums[half * PER_HALF])
            for tile in tl.static_range(half * PER_HALF + 1, (half + 1) * PER_HALF):
                peaks = tl.maximum(peaks, tl.abs(sums[tile]))
            unit = scale_partial(results, token, head, tl.max(peaks, 1), factor, half)[:, None]
            for tile in tl.static_range(half * PER_HALF, (half + 1) * PER_HALF):
                _store_tile(results, token, head, tile, float16_bits(sums[tile] * unit, dtype), D_V)
    else:
        for tile in tl.static_range(len(sums)):
            result = round_to(sums[tile] * factor[:, None], dtype)
            _store_tile(results, token, head, tile, result, D_V)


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
    dtype: tl.constexpr = queries.q.dtype.element_ty
    latent = ()
    for tile in tl.static_range(TILES):
        dims = tl.arange(0, TILE_WIDTH)[None, :]
        latent += (tl.load(q_rows + tile * TILE_WIDTH + dims, mask=is_head, other=0.0),)
    unit = _float16_unit(latent)
    q, sums = (), ()  # for each tile, its parts; q ends with any rope, whole
    for tile in tl.static_range(TILES):
        q += (_like_tile(latent[tile], unit, cache, tile * TILE_WIDTH),)
        sums += ([tl.zeros(part.shape, tl.float32) for part in q[tile]],)
    if HAS_ROPE:
        q += (tl.load(q_rows + LATENT + tl.arange(0, ROPE)[None, :], mask=is_head, other=0.0),)
    top = tl.full([BLOCK_H], LOWEST_LOGIT, tl.float32)
    total = tl.zeros([BLOCK_H], tl.float32)

    sums, top, total, has_rows = _attend(
        cache, columns, q, unit, sm_scale, sums, top, total, dtype, BLOCK_N
    )
    if HAS_EXTRA:  # Triton 3.6 cannot compare this tuple with None
        more = extra_columns(cache, extra, token, split_size)
        sums, top, total, has_more = _attend(
            extra, more, q, unit, sm_scale, sums, top, total, dtype, BLOCK_N
        )
        has_rows |= has_more

    factor = finish_softmax(results, token, head, top, total, has_rows)
    if cache.format.load_scales is not None:
        factor /= _weight_boost(dtype)
    _store_outputs(results, token, head, [_joined(parts) for parts in sums], factor, SCALED, D_V)
