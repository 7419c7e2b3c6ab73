"""The gated RMS norm. A program takes one head of a block of tokens."""

import triton.language as tl

from shared_ops.jet.kernels.common import batch_kernel, gated_norm
from shared_ops.runtime.triton_helpers import round_to


@batch_kernel
def normalize(
    x, gate, weight, out, eps, tokens,
    x_stride, x_head_stride, gate_stride, gate_head_stride, out_stride,
    V: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_V: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    head, column = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK_V)
    if OVERLAP is not None:  # see lone_token.py
        OVERLAP((weight + tl.minimum(column, V - 1),), WAIT=True)
    real = (token < tokens) & (column < V)
    values = tl.load(x + token * x_stride + head * x_head_stride + column, mask=real, other=0.0)
    values = values.to(tl.float32)
    result = gated_norm(
        values,
        tl.sum(values * values, 1)[:, None] / V,
        tl.load(gate + token * gate_stride + head * gate_head_stride + column, mask=real),
        tl.load(weight + column, mask=column < V),
        eps,
    )
    out += token * out_stride + head * V + column
    tl.store(out, round_to(result, out.dtype.element_ty), mask=real)
