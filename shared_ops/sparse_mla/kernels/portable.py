"""Sparse MLA in portable Triton. A program takes one token, a block of heads and a column range.

Each gathered tile serves as both keys and values. fp8 values are multiplied unscaled, which is
exact, and their scales are applied to the logits and the weights in float32.
"""

import triton
import triton.language as tl

from shared_ops.runtime.e4m3 import decode_e4m3
from shared_ops.runtime.triton_helpers import LOG2_E, dot, round_to
from shared_ops.sparse_mla.kernels.common import (
    GROUPS,
    LATENT,
    LOWEST_LOGIT,
    ROPE,
    ROPE_OFFSET,
    SCALES_OFFSET,
    UNALIGNED,
    UNSPECIALIZED,
    finish_softmax,
    float16_bits,
    is_valid,
    load_slots,
    output_rows,
    program_place,
    row_offsets,
    scale_part,
)

_SCAN = tl.constexpr(1024)
# A weight times an fp8 scale can be too small for float16, so it is carried this much larger.
_WEIGHT_BOOST = tl.constexpr(256.0)


@triton.jit
def _live_end(indices, start, end, slot_count):
    """One past the last valid column. Short requests end in a long run of −1."""
    last = tl.full([_SCAN], 0, tl.int32)
    for first in tl.range(start, end, _SCAN, num_stages=1):
        columns = first + tl.arange(0, _SCAN)
        last = tl.where(is_valid(load_slots(indices, columns, end), slot_count), columns + 1, last)
    return tl.max(last)


@triton.jit(do_not_specialize=UNSPECIALIZED, do_not_specialize_on_alignment=UNALIGNED)
def sparse_mla_portable(
    q, kv, indices, topk_length, attn_sink, out, max_logits, lse, parts,
    sm_scale, heads, topk, split_size, slot_count,
    q_token_stride, q_head_stride, page_stride, row_stride, indices_stride,
    out_token_stride, out_head_stride,
    HAS_ROPE: tl.constexpr, FP8: tl.constexpr, D_V: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, NATIVE_E4M3: tl.constexpr,
):  # fmt: skip
    # Narrow pieces give each thread few rows, and so few addresses to work out.
    PIECES: tl.constexpr = GROUPS if FP8 else 8
    WIDTH: tl.constexpr = LATENT // PIECES
    dtype: tl.constexpr = q.dtype.element_ty
    token, first_head, start, end = program_place(heads, topk, split_size, topk_length, BLOCK_H)
    indices += token * indices_stride
    head = first_head + tl.arange(0, BLOCK_H)
    is_head = (head < heads)[:, None]
    dims, rope_dims = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROPE)[None, :]

    q_rows = q + token * q_token_stride + head[:, None].to(tl.int64) * q_head_stride
    queries, sums = (), ()  # a [BLOCK_H, WIDTH] tile for each piece
    for piece in tl.static_range(PIECES):
        queries += (tl.load(q_rows + piece * WIDTH + dims, mask=is_head, other=0.0),)
        sums += (tl.zeros([BLOCK_H, WIDTH], tl.float32),)
    if HAS_ROPE:
        q_rope = tl.load(q_rows + LATENT + rope_dims, mask=is_head, other=0.0)
    top = tl.full([BLOCK_H], LOWEST_LOGIT, tl.float32)
    total = tl.zeros([BLOCK_H], tl.float32)

    next_slots = load_slots(indices, start + tl.arange(0, BLOCK_N), end)
    for first in range(start, _live_end(indices, start, end, slot_count), BLOCK_N):
        valid = is_valid(next_slots, slot_count)
        rows = kv + row_offsets(next_slots, page_stride, row_stride, PAGE_SIZE)
        next_slots = load_slots(indices, first + BLOCK_N + tl.arange(0, BLOCK_N), end)

        logits = tl.zeros([BLOCK_H, BLOCK_N], tl.float32)
        tiles, scales = (), ()
        for piece in tl.static_range(PIECES):
            tile = tl.load(rows[:, None] + piece * WIDTH + dims, mask=valid[:, None], other=0)
            if FP8:
                tile = round_to(decode_e4m3(tile, NATIVE_E4M3).to(tl.float32), dtype)
                row_scales = (rows + SCALES_OFFSET).to(tl.pointer_type(tl.float32))
                scales += (tl.load(row_scales + piece, mask=valid, other=0.0)[None, :],)
                logits += dot(queries[piece], tl.trans(tile)) * scales[piece]
            else:
                logits = dot(queries[piece], tl.trans(tile), logits)
            tiles += (tile,)
        if HAS_ROPE:
            if FP8:
                ropes = (rows + ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16))
                rope = tl.load(ropes[:, None] + rope_dims, mask=valid[:, None], other=0.0)
                if dtype != tl.bfloat16:
                    rope = rope.to(tl.float32).to(dtype)
            else:
                rope = tl.load(rows[:, None] + LATENT + rope_dims, mask=valid[:, None], other=0.0)
            logits = dot(q_rope, tl.trans(rope), logits)

        logits = tl.where(valid[None, :], logits * (sm_scale * LOG2_E), -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        decay = tl.exp2(top - new_top)
        weights = tl.exp2(logits - new_top[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
        new_sums = ()
        for piece in tl.static_range(PIECES):
            scaled = weights * (scales[piece] * _WEIGHT_BOOST) if FP8 else weights
            new_sums += (dot(round_to(scaled, dtype), tiles[piece], sums[piece] * decay[:, None]),)
        sums = new_sums

    factor = finish_softmax(top, total, token, head, heads, attn_sink, max_logits, lse, parts)
    if FP8:
        factor /= _WEIGHT_BOOST
    out_rows = output_rows(out, parts, token, head, heads, out_token_stride, out_head_stride)
    for piece in tl.static_range(PIECES):
        columns = piece * WIDTH + dims
        if FP8 and tl.num_programs(1) > 1:
            pair = tl.maximum(tl.abs(sums[piece]), tl.abs(sums[piece ^ 1]))
            unit = scale_part(tl.max(pair, 1), factor, token, head, heads, parts, piece // 2)
            result = float16_bits(sums[piece] * unit[:, None], dtype)
        else:
            result = round_to(sums[piece] * factor[:, None], dtype)
        tl.store(out_rows[:, None] + columns, result, mask=is_head & (columns < D_V))
