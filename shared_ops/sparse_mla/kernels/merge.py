"""Joining the parts that several programs computed for one token."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from shared_ops.runtime.triton_helpers import round_to
from shared_ops.sparse_mla.kernels.common import LATENT, LOWEST_LOGIT, part_statistics


@triton.jit(
    do_not_specialize=("heads", "splits"),
    do_not_specialize_on_alignment=("attn_sink", "max_logits", "lse"),
)
def sparse_mla_merge(
    parts, attn_sink, out, max_logits, lse, heads, splits, out_token_stride, out_head_stride,
    D_V: tl.constexpr, MAX_SPLITS: tl.constexpr, BLOCK_D: tl.constexpr, EARLY: tl.constexpr,
    FP8: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK_D values of one token's head.

    With EARLY it may start while the attention kernel runs, which hides its launch.
    """
    row = tl.program_id(0).to(tl.int64)
    token, head = row // heads, row % heads
    dims = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    part = row * splits + tl.arange(0, MAX_SPLITS)
    exists = tl.arange(0, MAX_SPLITS) < splits
    part_maxima, part_lse, part_scales = part_statistics(parts, tl.num_programs(0) * splits)
    if EARLY:
        gdc_wait()
    values = tl.load(
        parts + part[:, None] * LATENT + dims[None, :],
        mask=exists[:, None] & (dims < D_V)[None, :],
        other=0.0,
    )
    if FP8:
        tl.static_assert(2 * BLOCK_D == LATENT)
        values = values.to(tl.float16, bitcast=True)
        scales = tl.load(part_scales + part * 2 + tl.program_id(1), mask=exists, other=0.0)
    maxima = tl.load(part_maxima + part, mask=exists, other=-float("inf"))
    logs = tl.load(part_lse + part, mask=exists, other=float("inf"))

    top = tl.maximum(tl.max(maxima), LOWEST_LOGIT)
    weights = tl.where(logs == float("inf"), 0.0, tl.exp(logs - top))
    total = tl.sum(weights)
    empty = total == 0
    denominator = total
    if attn_sink is not None:
        denominator += tl.exp(tl.load(attn_sink + head) - top)
    if FP8:
        weights *= scales
    result = tl.sum(values.to(tl.float32) * weights[:, None], 0)
    result *= tl.where(empty, 0.0, 1 / denominator)
    out += token * out_token_stride + head * out_head_stride
    tl.store(out + dims, round_to(result, out.dtype.element_ty), mask=dims < D_V)
    if tl.program_id(1) == 0:
        tl.store(max_logits + row, tl.where(empty, -float("inf"), top))
        tl.store(lse + row, tl.where(empty, float("inf"), top + tl.log(total)))
