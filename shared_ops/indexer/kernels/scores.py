"""Indexer scores over a paged cache, for a batch that mixes prefills and decodes.

Keys lie along the rows of each product and heads along its columns. Triton deals the columns to the
warps eight at a time, so a group's tokens take turns with eight heads each: the sum over a token's
heads then stays within one warp, and almost wholly within a thread.
"""

import triton
import triton.language as tl

from shared_ops.formats.index_page import locate_keys
from shared_ops.indexer.kernels.heads import fold_terms
from shared_ops.indexer.kernels.pages import is_present, load_key_count, load_page, page_address
from shared_ops.indexer.kernels.spans import BY_BATCH, clear_arrivals, find_span
from shared_ops.runtime.e4m3 import WORD_SCALE, decode_e4m3_words
from shared_ops.runtime.triton_helpers import dot


@triton.jit
def _load_rows(rows, DIM: tl.constexpr, NATIVE: tl.constexpr):
    """Loaded as e4m3 where the GPU has that type, a tile goes straight to the tensor cores."""
    if NATIVE:
        tile = tl.load(rows.to(tl.pointer_type(tl.float8e4nv))[:, None] + tl.arange(0, DIM))
    else:
        words = rows.to(tl.pointer_type(tl.uint32))[:, None] + tl.arange(0, DIM // 4)
        tile = decode_e4m3_words(tl.load(words))
    return tile


@triton.jit
def _tile_pages(span, start, PAGE: tl.constexpr, BLOCK_K: tl.constexpr):
    """A scalar where a tile lies within one page, and otherwise a page for each key."""
    positions = start if PAGE % BLOCK_K == 0 else start + tl.arange(0, BLOCK_K)
    return load_page(span.table_row, positions, positions < span.end, PAGE)


@triton.jit
def _locate_tile(keys, page, start, DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK_K: tl.constexpr):
    if PAGE % BLOCK_K == 0:
        in_page = start // BLOCK_K % (PAGE // BLOCK_K) * BLOCK_K + tl.arange(0, BLOCK_K)
    else:
        in_page = (start + tl.arange(0, BLOCK_K)) % PAGE
    return locate_keys(page_address(keys, page), in_page, PAGE, DIM)


@triton.jit
def _sum_heads(logits, weight, TOKENS: tl.constexpr):
    """[keys, TOKENS]. A lone token's heads may lie in PARTS warps, and a group adds as it does."""
    PARTS: tl.constexpr = 4 if logits.shape[1] > 64 * TOKENS else 2
    sums = fold_terms(logits, tl.broadcast_to(weight[None, :], logits.shape), PARTS * TOKENS * 4)
    sums = tl.reshape(sums, (logits.shape[0], PARTS // 2, 2, TOKENS, 4))
    return tl.sum(tl.sum(tl.sum(sums, 1), 1), 2)


@triton.jit
def _score_tile(tile, q, weight, TOKENS: tl.constexpr, STEP: tl.constexpr):
    """[keys, TOKENS], from one product of STEP keys, or from two."""
    if tile.shape[0] == STEP:
        sums = _sum_heads(dot(tile, q), weight, TOKENS)
    else:
        top, bottom = tl.split(tl.permute(tl.reshape(tile, (2, STEP, tile.shape[1])), (1, 2, 0)))
        top_sums = _sum_heads(dot(top, q), weight, TOKENS)
        both = tl.join(top_sums, _sum_heads(dot(bottom, q), weight, TOKENS))
        sums = tl.reshape(tl.permute(both, (2, 0, 1)), (2 * STEP, TOKENS))
    return sums


@triton.jit
def _score_span(
    queries, keys, span, out, out_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, NATIVE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, TOKENS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, TOKENS * BLOCK_H)
    token = span.token + columns // 8 % TOKENS
    head = columns // (8 * TOKENS) * 8 + columns % 8
    # Columns past the last head repeat it, with no weight.
    q_rows = queries.q + token * queries.token_stride
    q_rows += tl.minimum(head, HEADS - 1).to(tl.int64) * queries.head_stride
    q = tl.trans(_load_rows(q_rows, DIM, NATIVE))  # [DIM, TOKENS · BLOCK_H]
    weight = tl.load(queries.weights + token * queries.weights_stride + head, head < HEADS, 0.0)
    count = load_key_count(keys, span.token + tl.arange(0, TOKENS), True)
    out_rows = out + (span.token + tl.arange(0, TOKENS)) * out_stride
    # Pages and scales are fetched a tile ahead by hand. Left to Triton, the lookup would take
    # half of the pipeline's stages, and the scales would not be pipelined.
    page = _tile_pages(span, span.first, PAGE, BLOCK_K)
    scale = tl.load(_locate_tile(keys, page, span.first, DIM, PAGE, BLOCK_K)[1])
    for start in range(span.first, span.end, BLOCK_K):
        next_page = _tile_pages(span, start + BLOCK_K, PAGE, BLOCK_K)
        rows = _locate_tile(keys, page, start, DIM, PAGE, BLOCK_K)[0]
        tile = _load_rows(rows, DIM, NATIVE)
        next_scale = tl.load(_locate_tile(keys, next_page, start + BLOCK_K, DIM, PAGE, BLOCK_K)[1])
        sums = _score_tile(tile, q, weight, TOKENS, STEP)
        scores = (sums if NATIVE else sums * (WORD_SCALE * WORD_SCALE)) * scale[:, None]
        present = tl.broadcast_to(is_present(keys, page), (BLOCK_K,))
        scores = tl.where(present[:, None], scores, float("-inf"))
        positions = start + tl.arange(0, BLOCK_K)
        if TOKENS == 1:  # Triton would pass a column's addresses through shared memory
            row = out + span.token * out_stride
            tl.store(row + positions, tl.reshape(scores, (BLOCK_K,)), positions < span.end)
        else:
            seen = positions[:, None] < count[None, :]
            tl.store(out_rows[None, :] + positions[:, None], scores, seen)
        page, scale = next_page, next_scale


@triton.jit(**BY_BATCH)
def indexer_scores_kernel(
    queries, keys, out, out_stride, arrivals, tokens, min_keys, min_span,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, NATIVE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    GROUP_STEP: tl.constexpr, LONE_BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A tile has BLOCK_K keys for a group, and a multiple of that for a lone token."""
    clear_arrivals(arrivals)
    shared, span = find_span(keys, tokens, min_keys, min_span, LONE_BLOCK_K, GROUP)
    if span.first < span.end:
        work = (queries, keys, span, out, out_stride)
        if shared:
            _score_span(*work, HEADS, DIM, PAGE, NATIVE, BLOCK_H, BLOCK_K, GROUP, GROUP_STEP)
        else:
            _score_span(*work, HEADS, DIM, PAGE, NATIVE, BLOCK_H, LONE_BLOCK_K, 1, BLOCK_K)
