"""Device functions that the Triton and the Gluon attention kernels share.

They create no tile, so they need no layout. Logits are kept in base 2.
"""

import triton
import triton.language as tl

from shared_ops.runtime.triton_helpers import LN_2, LOG2_E
from shared_ops.sparse_mla import formats

LATENT = tl.constexpr(formats.LATENT_DIM)
ROPE = tl.constexpr(formats.ROPE_DIM)
GROUP = tl.constexpr(formats.SCALE_GROUP)
GROUPS = tl.constexpr(formats.LATENT_DIM // formats.SCALE_GROUP)
SCALES_OFFSET = tl.constexpr(formats.SCALES_OFFSET)
ROPE_OFFSET = tl.constexpr(formats.ROPE_OFFSET)

# The running maximum starts finite, so that a tile with no valid slot gives no −inf − −inf.
LOWEST_LOGIT = tl.constexpr(-1e30)

# Arguments that change from batch to batch, and must not trigger a compilation.
UNSPECIALIZED = ("heads", "topk", "split_size", "slot_count", "indices_stride")
UNALIGNED = ("indices", "topk_length", "attn_sink", "max_logits", "lse")


@triton.jit
def program_place(heads, topk, split_size, topk_length, BLOCK_H: tl.constexpr):
    """This program's token, its first head, and the range of columns that it attends to."""
    # A token's head blocks are neighbours, so they find each other's rows in the L2 cache.
    head_blocks = (heads + BLOCK_H - 1) // BLOCK_H
    token = (tl.program_id(0) // head_blocks).to(tl.int64)
    first_head = tl.program_id(0) % head_blocks * BLOCK_H
    start = tl.program_id(1) * split_size
    end = tl.minimum(start + split_size, topk)
    if topk_length is not None:
        end = tl.minimum(end, tl.load(topk_length + token))
    return token, first_head, start, end


@triton.jit
def load_slots(indices, columns, end):
    return tl.load(indices + columns, mask=columns < end, other=-1)


@triton.jit
def is_valid(slots, slot_count):
    return (slots >= 0) & (slots < slot_count)


@triton.jit
def row_offsets(slots, page_stride, row_stride, PAGE_SIZE: tl.constexpr):
    slots = slots.to(tl.uint32)
    offsets = (slots // PAGE_SIZE).to(tl.int64) * page_stride
    if PAGE_SIZE > 1:
        offsets += (slots % PAGE_SIZE).to(tl.int64) * row_stride
    return offsets


@triton.jit
def part_statistics(parts, rows):
    """`parts` holds `rows` outputs of 512 values, then as many maxima, then as many lse.

    For fp8, a scale for each half of an output follows: see `scale_part`.
    """
    maxima = (parts + rows.to(tl.int64) * LATENT).to(tl.pointer_type(tl.float32))
    return maxima, maxima + rows, maxima + 2 * rows


@triton.jit
def finish_softmax(top, total, token, head, heads, attn_sink, max_logits, lse, parts):
    """Store the statistics of the whole or of this part. Returns the factor for the output."""
    splits = tl.num_programs(1)
    row = (token * heads + head) * splits + tl.program_id(1)
    denominator = total
    if splits > 1:
        max_logits, lse, _ = part_statistics(parts, _part_rows(heads, head.shape[0]))
    elif attn_sink is not None:
        sink = tl.load(attn_sink + head, mask=head < heads, other=0.0)
        denominator += tl.exp2(sink * LOG2_E - top)
    empty = total == 0
    tl.store(max_logits + row, tl.where(empty, -float("inf"), top * LN_2), mask=head < heads)
    log_total = (top + tl.log2(total)) * LN_2
    tl.store(lse + row, tl.where(empty, float("inf"), log_total), mask=head < heads)
    return tl.where(empty, 0.0, 1 / denominator)


@triton.jit
def scale_part(peak, factor, token, head, heads, parts, HALF: tl.constexpr):
    """Store the scale of one half. Returns the factor that takes its largest sum, `peak`, to 1.

    With fp8, a part travels as such values in float16. Its weights were rounded together with the
    rows' scales, and a second rounding to bfloat16 would exceed the tolerance.
    """
    row = (token * heads + head) * tl.num_programs(1) + tl.program_id(1)
    _, _, scales = part_statistics(parts, _part_rows(heads, head.shape[0]))
    peak = tl.maximum(peak, 1e-30)
    tl.store(scales + row * 2 + HALF, peak * factor, mask=head < heads)
    return 1 / peak


@triton.jit
def float16_bits(values, dtype: tl.constexpr):
    """Rounded to float16, for memory that is typed as `dtype`."""
    return values.to(tl.float16).to(dtype, bitcast=True)


@triton.jit
def _part_rows(heads, BLOCK_H: tl.constexpr):
    tokens = tl.num_programs(0) // ((heads + BLOCK_H - 1) // BLOCK_H)
    return tokens * heads * tl.num_programs(1)


@triton.jit
def output_rows(out, parts, token, head, heads, out_token_stride, out_head_stride):
    """Where each head's output starts: in `out`, or in `parts` when the columns are split."""
    splits = tl.num_programs(1)
    whole = token * out_token_stride + head.to(tl.int64) * out_head_stride
    part = ((token * heads + head) * splits + tl.program_id(1)) * LATENT
    if splits > 1:
        out, whole = parts, part
    return out + whole
