"""Indexer scores over a paged cache, for a batch that mixes prefills and decodes.

Keys lie along the rows of each product and heads along its columns, so the sum over heads stays
almost wholly within a thread.
"""

import triton
import triton.language as tl

from shared_ops.indexer.kernels.pages import load_key_count, load_page
from shared_ops.indexer.kernels.spans import BY_BATCH, find_span
from shared_ops.runtime.e4m3 import decode_e4m3
from shared_ops.runtime.triton_helpers import dot


@triton.jit
def _load_operand(rows, dims, NATIVE: tl.constexpr):
    """Loaded as e4m3 where the GPU has that type, a tile goes straight to the tensor cores."""
    if NATIVE:
        operand = tl.load(rows.to(tl.pointer_type(tl.float8e4nv)) + dims)
    else:
        operand = decode_e4m3(tl.load(rows + dims), False)
    return operand


@triton.jit
def _tile_pages(table_row, start, end, PAGE: tl.constexpr, BLOCK_K: tl.constexpr):
    """A scalar where a tile lies within one page, and otherwise a page for each key."""
    positions = start if PAGE % BLOCK_K == 0 else start + tl.arange(0, BLOCK_K)
    return load_page(table_row, positions, positions < end, PAGE)


@triton.jit
def _locate(cache, page, start, page_stride, pages, PAGE: tl.constexpr, BLOCK_K: tl.constexpr):
    """Each key's page address, place in it, and whether it exists. Page 0 stands in if not."""
    if PAGE % BLOCK_K == 0:
        in_page = start // BLOCK_K % (PAGE // BLOCK_K) * BLOCK_K + tl.arange(0, BLOCK_K)
    else:
        in_page = (start + tl.arange(0, BLOCK_K)) % PAGE
    present = (page >= 0) & (page < pages)
    return cache + tl.where(present, page, 0).to(tl.int64) * page_stride, in_page, present


@triton.jit
def _tile_scales(
    cache, page, start, page_stride, pages,
    DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    base, in_page, _ = _locate(cache, page, start, page_stride, pages, PAGE, BLOCK_K)
    return tl.load((base + PAGE * DIM).to(tl.pointer_type(tl.float32)) + in_page)


@triton.jit
def _score_span(
    q, weights, cache, table_row, key_counts, out, first, end,
    q_stride, q_head_stride, weights_stride, page_stride, pages, capacity, out_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, NATIVE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, TOKENS * BLOCK_H)
    token, head = (columns // BLOCK_H).to(tl.int64), columns % BLOCK_H
    dims = tl.arange(0, DIM)
    # Columns past the last head repeat it, with no weight.
    q_rows = q + token * q_stride + tl.minimum(head, HEADS - 1).to(tl.int64) * q_head_stride
    queries = _load_operand(q_rows[None, :], dims[:, None], NATIVE)  # [DIM, TOKENS · BLOCK_H]
    weight = tl.load(weights + token * weights_stride + head, head < HEADS, 0.0)
    count = load_key_count(key_counts, tl.arange(0, TOKENS), True, capacity)
    out_rows = out + tl.arange(0, TOKENS) * out_stride
    # Pages and scales are fetched a tile ahead by hand. Left to Triton, the lookup would take
    # half of the pipeline's stages, and the scales would not be pipelined.
    page = _tile_pages(table_row, first, end, PAGE, BLOCK_K)
    scale = _tile_scales(cache, page, first, page_stride, pages, DIM, PAGE, BLOCK_K)
    for start in range(first, end, BLOCK_K):
        next_page = _tile_pages(table_row, start + BLOCK_K, end, PAGE, BLOCK_K)
        base, in_page, present = _locate(cache, page, start, page_stride, pages, PAGE, BLOCK_K)
        keys = _load_operand((base + in_page * DIM)[:, None], dims[None, :], NATIVE)
        next_scale = _tile_scales(
            cache, next_page, start + BLOCK_K, page_stride, pages, DIM, PAGE, BLOCK_K
        )
        logits = dot(keys, queries)  # [BLOCK_K, TOKENS · BLOCK_H]
        terms = tl.maximum(logits, 0.0, tl.PropagateNan.ALL) * weight[None, :]
        scores = tl.sum(tl.reshape(terms, (BLOCK_K, TOKENS, BLOCK_H)), 2) * scale[:, None]
        present = tl.broadcast_to(present, (BLOCK_K,))
        scores = tl.where(present[:, None], scores, float("-inf"))
        positions = start + tl.arange(0, BLOCK_K)
        seen = positions[:, None] < count[None, :]
        tl.store(out_rows[None, :] + positions[:, None], scores, seen)
        page, scale = next_page, next_scale


@triton.jit(**BY_BATCH)
def indexer_scores_kernel(
    q, weights, cache, table, request_ids, key_counts, out,
    tokens, requests, capacity, table_stride, pages, min_keys, out_stride, min_tiles,
    q_stride, q_head_stride, weights_stride, page_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, NATIVE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    shared, token, request, first, end = find_span(
        request_ids, key_counts, tokens, requests, capacity, min_keys, min_tiles, BLOCK_K, GROUP
    )
    if first < end:
        span = (
            q + token * q_stride, weights + token * weights_stride, cache,
            table + request * table_stride, key_counts + token, out + token * out_stride, first,
            end, q_stride, q_head_stride, weights_stride, page_stride, pages, capacity, out_stride,
        )  # fmt: skip
        if shared:
            _score_span(*span, HEADS, DIM, PAGE, NATIVE, BLOCK_H, BLOCK_K, GROUP)
        else:
            _score_span(*span, HEADS, DIM, PAGE, NATIVE, BLOCK_H, BLOCK_K, 1)
