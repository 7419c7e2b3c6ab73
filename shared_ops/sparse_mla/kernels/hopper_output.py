"""Rounding an sm90 kernel's result to 16 bits."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Two values to bfloat16, or to float16 if the columns are split.
_ROUND_PAIR = gl.constexpr("""{
.reg .pred split;
.reg .b32 bits;
setp.gt.s32 split, $3, 1;
cvt.rn.bf16x2.f32 bits, $2, $1;
@split cvt.rn.f16x2.f32 bits, $2, $1;
mov.b32 $0, bits;
}""")


@gluon.jit
def output_bits(values, dtype: gl.constexpr, SCALED: gl.constexpr):
    """As `out` or a partial result holds them. Without a branch, the code is half as long."""
    if SCALED:
        splits = gl.full(values.shape, gl.num_programs(1), gl.int32, values.type.layout)
        return gl.inline_asm_elementwise(
            _ROUND_PAIR, "=r,f,f,r,r", [values, splits], gl.bfloat16, True, 2
        )
    else:
        return values.to(dtype)
