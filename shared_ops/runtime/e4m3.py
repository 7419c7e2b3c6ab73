"""Device functions for e4m3 values held as uint8. Importing this module imports Triton.

sm80 has no e4m3 conversion, so each function has an integer path. NATIVE, from
`Gpu.converts_e4m3`, picks the hardware's. Merely moved into a wider type's fields, a NaN byte
(0x7F or 0xFF) reads as ±480, so each decoder says what it makes of one.
"""

import triton
import triton.language as tl

from shared_ops.runtime.triton_helpers import INTERPRETED, round_to

E4M3_MAX = tl.constexpr(448.0)
WORD_SCALE = tl.constexpr(256.0)
# Times this, every finite value is exact in float16, and 480 overflows.
KEY_GAIN = tl.constexpr(144.0)


@triton.jit
def encode_e4m3(x, NATIVE: tl.constexpr):
    """The byte nearest to each float32: ties go to even, and ±448 is the limit."""
    if NATIVE:
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), E4M3_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Floats near 2¹⁴ are 2⁻⁹ apart, as e4m3's subnormals are: the addition rounds for us.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal) | sign)
        codes = codes.to(tl.uint8)
    return codes


@triton.jit
def power_of_two_scale(amax):
    """The least power of two that brings a positive, finite float32 `amax` within ±448."""
    # 448 is 1.75 × 2⁸: a mantissa above 1.75 carries into the exponent.
    exponent = ((amax.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    return (tl.maximum(exponent, 1) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _words(columns):
    """[rows, 2n] of up to 16 bits -> uint32 [rows, n]. Free where a thread holds neighbours."""
    first, second = tl.split(columns.reshape(columns.shape[0], columns.shape[1] // 2, 2))
    return first.to(tl.uint32) | (second.to(tl.uint32) << 16)


@triton.jit
def _halves(words):
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))


@triton.jit
def _float16_bits(shifted):
    """From a byte × 2⁷ in each half of a uint32: its value over WORD_SCALE, or NaN.

    All but the sign already lie in float16's fields, subnormals included. The subtraction borrows
    past them for a negative value, which moves the sign up, and for NaN, which fills the exponent.
    """
    return shifted ^ ((0x3F7F3F7F - shifted) & 0xC000C000)


@triton.jit
def decode_e4m3(codes, NATIVE: tl.constexpr):
    """uint8 [rows, columns] -> each byte's exact value in float16, NaN included."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = _halves(_float16_bits(_words(codes) << 7)).reshape(codes.shape)
        values = (bits.to(tl.float16, bitcast=True) * WORD_SCALE).to(tl.float16)
    return values


@triton.jit
def decode_e4m3_words(words):
    """uint32 [rows, n] -> float16 [rows, 4n], NaN included, for a GPU without the conversion.

    The values are WORD_SCALE too small, and each word's are in the order 0, 2, 1, 3, so both
    sides of a product must come from here. In return, it takes two instructions a value.
    """
    even = _float16_bits((words << 7) & 0x7F807F80)
    odd = _float16_bits((words >> 1) & 0x7F807F80)
    bits = tl.permute(tl.join(_halves(even), _halves(odd)), (0, 1, 3, 2))
    return tl.reshape(bits, (words.shape[0], 4 * words.shape[1])).to(tl.float16, bitcast=True)


@triton.jit
def _rebiased(bits, dtype: tl.constexpr, GAIN: tl.constexpr = 1.0):
    """GAIN times the value of an e4m3 byte that has been moved into the 16-bit `dtype`'s fields."""
    FACTOR: tl.constexpr = GAIN * (2.0**120 if dtype == tl.bfloat16 else 256.0)
    if INTERPRETED and dtype == tl.bfloat16:
        values = round_to((bits << 16).to(tl.float32, bitcast=True) * FACTOR, dtype)
    else:
        values = bits.to(tl.uint16).to(dtype, bitcast=True) * tl.full([], FACTOR, dtype)
    return values


@triton.jit
def _high_keys(words):
    """uint32 [rows, n], with a pair in each half -> [rows, 2n]."""
    bits = (words & 0x80008000) | ((words >> 1) & 0x3F803F80)
    # In this order, ptxas joins the two multiplications.
    second = _rebiased(bits >> 16, tl.float16, KEY_GAIN)
    return tl.interleave(_rebiased(bits, tl.float16, KEY_GAIN), second)


@triton.jit
def decode_e4m3_keys(pairs):
    """uint16 [rows, n] -> the values of the low bytes and of the high, times KEY_GAIN, in float16.

    A NaN byte gives an infinity, at no cost. For a tile of which a thread holds neighbouring
    columns, this takes half the instructions of `decode_finite_e4m3`.
    """
    words = _words(pairs)
    return _high_keys(words << 8), _high_keys(words)


@triton.jit
def _high_bytes(pairs, dtype: tl.constexpr):
    """`pairs` is int32, with a pair in its upper half."""
    SHIFT: tl.constexpr = 4 if dtype == tl.bfloat16 else 1
    return _rebiased((pairs >> (16 + SHIFT)) & (0x8000 | 0x7F00 >> SHIFT), dtype)


@triton.jit
def decode_finite_e4m3(pairs, dtype: tl.constexpr):
    """uint16 [rows, n] -> the exact values of the low bytes and of the high, in a 16-bit `dtype`.

    A NaN byte gives ±480, so the same bytes must reach the result through another decoder too.
    """
    wide = pairs.to(tl.int32)
    return _high_bytes(wide << 24, dtype), _high_bytes(wide << 16, dtype)
