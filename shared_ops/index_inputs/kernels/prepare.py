"""The indexer's norm, rope, rotation and rounding, in one launch.

The first programs each take a tile of query heads, and the others a tile of keys. Rope needs each
channel's partner, which is loaded as a second tile and passes the same norm.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.index_inputs.kernels.quantize import round_rows
from shared_ops.runtime.launch import unspecialized
from shared_ops.runtime.triton_helpers import round_to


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
def _turned(
    x, partner, tables, token, exists, dims,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROTATIONS: tl.constexpr,
):  # fmt: skip
    position = tl.load(tables.positions + token, exists, 0).to(tl.int64)[:, None]
    known = (position >= 0) & (position < tables.length)
    pair = dims // 2 if INTERLEAVED else dims % PAIRS
    is_first = dims % 2 == 0 if INTERLEAVED else dims < PAIRS
    turns = dims < 2 * PAIRS
    cos = tl.load(tables.cos + position * tables.cos_stride + pair, known & turns).to(tl.float32)
    sin = tl.load(tables.sin + position * tables.sin_stride + pair, known & turns).to(tl.float32)
    x = tl.where(turns, x * cos + partner * tl.where(is_first, -sin, sin), x)
    return _hadamard(tl.where(known, x, float("nan")), ROTATIONS)


@triton.jit
def _scaled(x, weight, bias, dims, DIM: tl.constexpr):
    scale = tl.load(weight + dims, dims < DIM, 0.0).to(tl.float32)
    return x * scale + tl.load(bias + dims, dims < DIM, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def prepare_index_inputs_kernel(
    q, k, weights, tables, norm_weight, norm_bias, norm_eps, values, scales, keys,
    tokens, heads, q_stride, q_head_stride, k_stride, weights_stride,
    DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROTATIONS: tl.constexpr,
    NATIVE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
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
    if is_query:
        token, head = row // heads, row % heads
        source = (q + token * q_stride + head * q_head_stride)[:, None]
        x = tl.load(source + dims, inside, 0.0).to(tl.float32)
        partner = tl.load(source + partners, inside, 0.0).to(tl.float32)
        x = _turned(x, partner, tables, token, exists, dims, PAIRS, INTERLEAVED, ROTATIONS)
        codes, scale = round_rows(x, NATIVE)
        scale *= tl.load(weights + token * weights_stride + head, exists).to(tl.float32)
        tl.store(values + row[:, None] * DIM + dims, codes, inside)
        tl.store(scales + row, scale, exists)
    else:
        source = (k + row * k_stride)[:, None]
        x = tl.load(source + dims, inside, 0.0).to(tl.float32)
        partner = tl.load(source + partners, inside, 0.0).to(tl.float32)
        mean = tl.sum(x, 1)[:, None] / DIM
        x, partner = tl.where(inside, x - mean, 0.0), partner - mean
        variance = tl.sum(x * x, 1)[:, None] / DIM
        # NaN where the squares overflowed: the bias would pass for an answer.
        spread = tl.rsqrt(variance + norm_eps) + variance * 0.0
        x = _scaled(x * spread, norm_weight, norm_bias, dims, DIM)
        partner = _scaled(partner * spread, norm_weight, norm_bias, partners, DIM)
        x = _turned(x, partner, tables, row, exists, dims, PAIRS, INTERLEAVED, ROTATIONS)
        tl.store(keys + row[:, None] * DIM + dims, round_to(x, keys.dtype.element_ty), inside)
