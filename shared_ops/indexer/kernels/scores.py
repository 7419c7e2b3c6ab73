"""Indexer scores over a paged cache, for a batch that mixes prefills and decodes.

Keys lie along the rows of each product and heads along its columns, so the sum over heads stays
almost wholly within a thread.
"""

import triton
import triton.language as tl

from shared_ops.formats.index_page import locate_keys
from shared_ops.indexer.kernels.pages import is_present, load_key_count, load_page, page_address
from shared_ops.indexer.kernels.spans import BY_BATCH, find_span
from shared_ops.runtime.e4m3 import WORD_SCALE, decode_e4m3, decode_e4m3_words, in_word_order
from shared_ops.runtime.triton_helpers import dot


@triton.jit
def _load_queries(rows, DIM: tl.constexpr, NATIVE: tl.constexpr):
    """[DIM, rows], in the order of `_load_keys`."""
    dims = tl.arange(0, DIM)
    if NATIVE:
        q = tl.load(rows.to(tl.pointer_type(tl.float8e4nv))[None, :] + dims[:, None])
    else:
        q = tl.trans(in_word_order(decode_e4m3(tl.load(rows[:, None] + dims[None, :]), False)))
    return q


@triton.jit
def _load_keys(rows, DIM: tl.constexpr, NATIVE: tl.constexpr):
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
def _score_span(
    queries, keys, span, out, out_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, NATIVE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, TOKENS * BLOCK_H)
    token, head = span.token + columns // BLOCK_H, columns % BLOCK_H
    # Columns past the last head repeat it, with no weight.
    q_rows = queries.q + token * queries.token_stride
    q_rows += tl.minimum(head, HEADS - 1).to(tl.int64) * queries.head_stride
    q = _load_queries(q_rows, DIM, NATIVE)  # [DIM, TOKENS · BLOCK_H]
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
        tile = _load_keys(rows, DIM, NATIVE)
        next_scale = tl.load(_locate_tile(keys, next_page, start + BLOCK_K, DIM, PAGE, BLOCK_K)[1])
        logits = dot(tile, q)  # [BLOCK_K, TOKENS · BLOCK_H]
        terms = tl.maximum(logits, 0.0, tl.PropagateNan.ALL) * weight[None, :]
        sums = tl.sum(tl.reshape(terms, (BLOCK_K, TOKENS, BLOCK_H)), 2)
        scores = (sums if NATIVE else sums * WORD_SCALE) * scale[:, None]
        present = tl.broadcast_to(is_present(keys, page), (BLOCK_K,))
        scores = tl.where(present[:, None], scores, float("-inf"))
        positions = start + tl.arange(0, BLOCK_K)
        seen = positions[:, None] < count[None, :]
        tl.store(out_rows[None, :] + positions[:, None], scores, seen)
        page, scale = next_page, next_scale


@triton.jit(**BY_BATCH)
def indexer_scores_kernel(
    queries, keys, out, out_stride, tokens, min_keys, min_tiles,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, NATIVE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    shared, span = find_span(keys, tokens, min_keys, min_tiles, BLOCK_K, GROUP)
    if span.first < span.end:
        work = (queries, keys, span, out, out_stride)
        if shared:
            _score_span(*work, HEADS, DIM, PAGE, NATIVE, BLOCK_H, BLOCK_K, GROUP)
        else:
            _score_span(*work, HEADS, DIM, PAGE, NATIVE, BLOCK_H, BLOCK_K, 1)
