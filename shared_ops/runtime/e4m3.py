"""Device functions for e4m3 values held as uint8. Importing this module imports Triton.

sm80 has no e4m3 conversion, so each function has an integer path. NATIVE, from
`Gpu.converts_e4m3`, picks the hardware's.
"""

import triton
import triton.language as tl

from shared_ops.runtime.triton_helpers import INTERPRETED, round_to

E4M3_MAX = tl.constexpr(448.0)
WORD_SCALE = tl.constexpr(256.0)


@triton.jit
def decode_e4m3(codes, NATIVE: tl.constexpr):
    """The exact float16 value of each finite byte. Keep NaN in a scale, not in the bytes."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Moved into float16's fields, subnormals included, a value is 2⁸ too small.
        bits = codes.to(tl.uint16)
        bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        values = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float16)
    return values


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
def _halves(words):
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))


@triton.jit
def decode_e4m3_words(words):
    """uint32 [rows, n] -> float16 [rows, 4n], for a GPU without the conversion.

    The values are WORD_SCALE too small, and each word's are in the order 0, 2, 1, 3, so both
    sides of a product must come from here. In return, it takes under a third of `decode_e4m3`'s
    instructions.
    """
    shifted = words << 8
    even = (shifted & 0x80008000) | ((shifted >> 1) & 0x3F803F80)
    odd = (words & 0x80008000) | ((words >> 1) & 0x3F803F80)
    bits = tl.permute(tl.join(_halves(even), _halves(odd)), (0, 1, 3, 2))
    return tl.reshape(bits, (words.shape[0], 4 * words.shape[1])).to(tl.float16, bitcast=True)


@triton.jit
def _rebiased(bits, dtype: tl.constexpr):
    """The value of an e4m3 byte that has been moved into the 16-bit `dtype`'s fields."""
    FACTOR: tl.constexpr = 2.0**120 if dtype == tl.bfloat16 else 256.0
    if INTERPRETED and dtype == tl.bfloat16:
        values = round_to((bits << 16).to(tl.float32, bitcast=True) * FACTOR, dtype)
    else:
        values = bits.to(tl.uint16).to(dtype, bitcast=True) * tl.full([], FACTOR, dtype)
    return values


@triton.jit
def _high_bytes(pairs, dtype: tl.constexpr):
    """`pairs` is int32, with a pair in its upper half."""
    SHIFT: tl.constexpr = 4 if dtype == tl.bfloat16 else 1
    return _rebiased((pairs >> (16 + SHIFT)) & (0x8000 | 0x7F00 >> SHIFT), dtype)


@triton.jit
def _high_bytes_of_words(words, dtype: tl.constexpr):
    """uint32 [rows, n], with a pair in each half -> [rows, 2n]."""
    SHIFT: tl.constexpr = 4 if dtype == tl.bfloat16 else 1
    bits = (words & 0x80008000) | ((words >> SHIFT) & (0x7F007F00 >> SHIFT))
    second = _rebiased(bits >> 16, dtype)  # in this order, ptxas joins the two multiplications
    return tl.interleave(_rebiased(bits, dtype), second)


@triton.jit
def decode_e4m3_pairs(pairs, dtype: tl.constexpr, BY_WORDS: tl.constexpr):
    """uint16 [rows, n] -> the exact values of the low bytes and of the high, in a 16-bit `dtype`.

    BY_WORDS takes half the instructions, for a tile of which a thread holds neighbouring columns.
    To bfloat16, the hardware's conversion takes more, since it gives only float16.
    """
    if BY_WORDS:
        first, second = tl.split(pairs.reshape(pairs.shape[0], pairs.shape[1] // 2, 2))
        words = first.to(tl.uint32) | (second.to(tl.uint32) << 16)
        low, high = _high_bytes_of_words(words << 8, dtype), _high_bytes_of_words(words, dtype)
    else:
        wide = pairs.to(tl.int32)
        low, high = _high_bytes(wide << 24, dtype), _high_bytes(wide << 16, dtype)
    return low, high
