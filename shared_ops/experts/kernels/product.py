"""An expert's matrix times a tile of its pairs. Weights are decoded in registers as they arrive."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.experts.kernels.pairs import find_tile
from shared_ops.runtime.e4m3 import decode_e4m3
from shared_ops.runtime.triton_helpers import dot, round_to


class KernelWeights(NamedTuple):
    """Quantised values and e8m0 scales travel as uint8."""

    data: Any
    expert_stride: Any
    row_stride: Any
    scales: Any = None
    scales_expert_stride: Any = None
    scales_row_stride: Any = None
    scales_stride: Any = None


class Layout(NamedTuple):
    """What is known of the weights at compile time."""

    columns: int
    packed: bool  # two e2m1 values a byte
    block_rows: int
    block_columns: int
    converts_e4m3: bool


@triton.jit
def _decode_e2m1(codes):
    """The float16 value of the low four bits. Moved into its fields, a value is 2¹⁴ too small."""
    bits = codes.to(tl.uint16)
    bits = ((bits & 0x8) << 12) | ((bits & 0x7) << 9)
    return (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 16384.0).to(tl.float16)


@triton.jit
def _decode_e8m0(codes):
    bits = codes.to(tl.int32) << 23
    bits = tl.where(codes == 0, 1 << 22, tl.where(codes == 255, 0x7FC00000, bits))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _load_weights(
    weights, expert, row, real, start,
    dtype: tl.constexpr, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """[rows, BLOCK_K] from column `start`, with zeros outside the matrix. `row` is [rows, 1]."""
    PER_ITEM: tl.constexpr = 1 + LAYOUT.packed
    item = start // PER_ITEM + tl.arange(0, BLOCK_K // PER_ITEM)[None, :]
    source = weights.data + expert * weights.expert_stride + row * weights.row_stride + item
    values = tl.load(source, real & (item < LAYOUT.columns // PER_ITEM), other=0)
    if weights.scales is not None:
        if LAYOUT.packed:
            values = tl.interleave(_decode_e2m1(values), _decode_e2m1(values >> 4))
        else:
            values = decode_e4m3(values, LAYOUT.converts_e4m3)
        GROUP: tl.constexpr = min(LAYOUT.block_columns, BLOCK_K)
        first = start + GROUP * tl.arange(0, BLOCK_K // GROUP)[None, :]
        at = expert * weights.scales_expert_stride
        at += (row // LAYOUT.block_rows) * weights.scales_row_stride
        at += (first // LAYOUT.block_columns).to(tl.int64) * weights.scales_stride
        scales = tl.load(weights.scales + at, real & (first < LAYOUT.columns), other=0)
        if scales.dtype == tl.uint8:
            scales = _decode_e8m0(scales)
        if GROUP < BLOCK_K:
            groups = tl.broadcast_to(scales[:, :, None], (row.shape[0], BLOCK_K // GROUP, GROUP))
            scales = tl.reshape(groups, values.shape)
        values = round_to(values.to(tl.float32) * scales, dtype)
    return values


@triton.jit
def expert_product(
    x, weights, order, counts, out, x_stride, limit,
    LAYOUT: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, GATED: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Fills `out[pair, :WIDTH]`. If GATED, the matrix has WIDTH gate rows and then WIDTH up rows.

    The weights are the left operand, which tensor cores take from registers.
    """
    expert, pairs = find_tile(counts, order, tl.program_id(1), EXPERTS, BLOCK_E, BLOCK_P)
    if expert < EXPERTS:
        row = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        pair, real = pairs[None, :], row < WIDTH
        source = x + (pair // PAIRS_PER_ROW) * x_stride
        result = tl.zeros((BLOCK_N, BLOCK_P), tl.float32)
        up = tl.zeros((BLOCK_N, BLOCK_P), tl.float32)
        for start in range(0, LAYOUT.columns, BLOCK_K):
            column = start + tl.arange(0, BLOCK_K)[:, None]
            inputs = tl.load(source + column, (pair >= 0) & (column < LAYOUT.columns), other=0.0)
            tile = _load_weights(weights, expert, row, real, start, inputs.dtype, LAYOUT, BLOCK_K)
            result = dot(tile, inputs, result)
            if GATED:
                tile = _load_weights(
                    weights, expert, row + WIDTH, real, start, inputs.dtype, LAYOUT, BLOCK_K
                )
                up = dot(tile, inputs, up)
        if GATED:
            # Not `tl.minimum`, which would turn a NaN into the limit.
            gate = tl.where(result > limit, limit, result)
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
            result = gate * tl.sigmoid(gate) * up
        result = round_to(result, out.dtype.element_ty)
        tl.store(out + pair * WIDTH + row, result, real & (pair >= 0))
