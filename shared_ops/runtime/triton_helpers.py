"""Device functions that every kernel shares. Importing this module imports Triton.

Triton's interpreter keeps bfloat16 as raw integers: it multiplies them as such, and truncates
when it converts to them. So kernels do their arithmetic in float32, multiply tiles with `dot` and
round with `round_to`. Compiled, these are plain `tl.dot` and `.to`.
"""

import triton
import triton.language as tl

from shared_ops.runtime.devices import triton_is_interpreted

INTERPRETED = tl.constexpr(triton_is_interpreted())
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def dot(a, b, acc=None):
    """a @ b + acc, accumulated in float32. Float32 operands keep their full precision."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:
        product = tl.dot(a, b, acc, input_precision="ieee")
    else:
        product = tl.dot(a, b, acc)
    return product


@triton.jit
def round_to(x, dtype: tl.constexpr):
    """Round float32 to the nearest `dtype`, ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def inverse_root(squares, eps):
    """NaN where the squares overflowed: zero would pass for an answer."""
    return tl.rsqrt(squares + eps) + squares * 0.0
