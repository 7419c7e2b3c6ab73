"""The indexer's norm, rope, rotation, rounding and cache write, in one launch.

The first programs each take a tile of query heads, and the others a tile of keys. Rope needs each
channel's partner, which is loaded as a second tile and passes the same norm.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.index_inputs.kernels.quantize import round_rows, store_keys
from shared_ops.runtime.launch import unspecialized
from shared_ops.runtime.triton_helpers import inverse_root, round_to


@unspecialized("positions", "length")
class Tables(NamedTuple):
    positions: Any
    cos: Any
    cos_stride: Any
    sin: Any
    sin_stride: Any
    length: Any


@triton.jit
def _partner_of(dims, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    partner = dims ^ 1 if INTERLEAVED else (dims + PAIRS) % (2 * PAIRS)
    return tl.where(dims < 2 * PAIRS, partner, dims)


@triton.jit
def _hadamard(x, ROTATIONS: tl.constexpr):
    """Each round mixes neighbours and moves their index's lowest bit to the top."""
    for _ in tl.static_range(ROTATIONS):
        a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        x = tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), x.shape)
    return x * 2.0 ** (-0.5 * ROTATIONS)


@triton.jit
def _angles(tables, token, exists, dims, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """What multiplies each channel and its partner. NaN for a position outside the tables."""
    position = tl.load(tables.positions + token, exists, 0).to(tl.int64)[:, None]
    known = (position >= 0) & (position < tables.length)
    pair = dims // 2 if INTERLEAVED else dims % PAIRS
    is_first = dims % 2 == 0 if INTERLEAVED else dims < PAIRS
    turns = known & (dims < 2 * PAIRS)
    cos = tl.load(tables.cos + position * tables.cos_stride + pair, turns, 1.0).to(tl.float32)
    sin = tl.load(tables.sin + position * tables.sin_stride + pair, turns, 0.0).to(tl.float32)
    return tl.where(known, cos, float("nan")), tl.where(is_first, -sin, sin)


@triton.jit
def _with_partners(start, dims, partners, mask):
    x, partner = tl.load(start + dims, mask, 0.0), tl.load(start + partners, mask, 0.0)
    return x.to(tl.float32), partner.to(tl.float32)


@triton.jit(do_not_specialize=["tokens", "pages"], do_not_specialize_on_alignment=["slots"])
def prepare_index_inputs_kernel(
    q, k, weights, tables, norm_weight, norm_bias, norm_eps, values, scales,
    cache, slots, pages, page_stride,
    tokens, heads, q_stride, q_head_stride, k_stride, weights_stride,
    DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROTATIONS: tl.constexpr,
    PAGE: tl.constexpr, NATIVE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """ROTATIONS is log₂ DIM with the Hadamard rotation, and 0 without."""
    rows = tokens.to(tl.int64) * heads
    query_programs = tl.cdiv(rows, BLOCK_ROWS)
    is_query = tl.program_id(0) < query_programs
    row = (tl.program_id(0) - tl.where(is_query, 0, query_programs)) * BLOCK_ROWS
    row += tl.arange(0, BLOCK_ROWS)
    exists = row < tl.where(is_query, rows, tokens)
    dims = tl.arange(0, BLOCK_D)[None, :]
    partners = _partner_of(dims, PAIRS, INTERLEAVED)
    inside = exists[:, None] & (dims < DIM)
    # Each branch loads everything before its first reduction, which no load can overtake.
    if is_query:
        token, head = row // heads, row % heads
        source = (q + token * q_stride + head * q_head_stride)[:, None]
        x, partner = _with_partners(source, dims, partners, inside)
        share = tl.load(weights + token * weights_stride + head, exists).to(tl.float32)
        cos, sin = _angles(tables, token, exists, dims, PAIRS, INTERLEAVED)
        codes, scale = round_rows(_hadamard(x * cos + partner * sin, ROTATIONS), NATIVE)
        tl.store(values + row[:, None] * DIM + dims, codes, inside)
        tl.store(scales + row, scale * share, exists)
    else:
        slot = tl.load(slots + row, exists, -1)
        x, partner = _with_partners((k + row * k_stride)[:, None], dims, partners, inside)
        gain, partner_gain = _with_partners(norm_weight, dims, partners, dims < DIM)
        bias, partner_bias = _with_partners(norm_bias, dims, partners, dims < DIM)
        cos, sin = _angles(tables, row, exists, dims, PAIRS, INTERLEAVED)
        mean = tl.sum(x, 1)[:, None] / DIM
        x, partner = tl.where(inside, x - mean, 0.0), partner - mean
        spread = inverse_root(tl.sum(x * x, 1)[:, None] / DIM, norm_eps)
        x, partner = x * spread * gain + bias, partner * spread * partner_gain + partner_bias
        x = _hadamard(x * cos + partner * sin, ROTATIONS)
        key = round_to(x, k.dtype.element_ty)  # as the model's own would be
        store_keys(key, cache, slot, pages, page_stride, PAGE, DIM, NATIVE)
