"""Indexer scores on sm90.

A tile of keys stays in registers while it is multiplied by each token's heads in turn, and one
token's sum over heads runs while the tensor cores work on the next token. At up to 32 heads, tokens
take their turns in pairs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from shared_ops.formats.index_page import locate_keys
from shared_ops.indexer.kernels.heads import fold_terms, halves
from shared_ops.indexer.kernels.pages import is_present, load_key_count, page_address
from shared_ops.indexer.kernels.spans import BY_BATCH, clear_arrivals, find_span
from shared_ops.indexer.kernels.tiles import side_by_side
from shared_ops.runtime.gluon_compat import async_load, barrier
from shared_ops.runtime.gluon_helpers import FLAT_LAYOUT, VECTOR_LAYOUT

_TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8))
_COPY = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))


@gluon.constexpr_function
def _by_token(tokens):
    """[64 keys, tokens, 2, 2]: the four lanes that shared a key's heads have a token each."""
    registers = [[0, 0, 0, 1], [0, 0, 1, 0], [8, 0, 0, 0]]
    lanes = [[0, bit % tokens, 0, 0] for bit in (1, 2)] + [[bit, 0, 0, 0] for bit in (1, 2, 4)]
    warps = [[16, 0, 0, 0], [32, 0, 0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, tokens, 2, 2])


@gluon.jit
def _fetch(tile, scales, keys, page, start, end, PAGE: gl.constexpr):
    """Start copying the keys from `start`, and their scales. Page 0 stands in for an absent one."""
    BLOCK_K: gl.constexpr = tile.shape[0]
    DIM: gl.constexpr = tile.shape[1]
    in_page = start // BLOCK_K % (PAGE // BLOCK_K) * BLOCK_K
    rows = gl.arange(0, BLOCK_K, gl.SliceLayout(1, _COPY))[:, None]
    offsets = rows * DIM + gl.arange(0, DIM, gl.SliceLayout(0, _COPY))[None, :]
    values, factors = locate_keys(page_address(keys, page), in_page, PAGE, DIM)
    values = values.to(gl.pointer_type(gl.float8e4nv))
    async_load(tile, values + offsets, start < end, cache_modifier=".cg")
    async_load(scales, factors + gl.arange(0, BLOCK_K, FLAT_LAYOUT), start < end)
    async_copy.commit_group()


@gluon.jit
def _sum_lanes(parts, SCORES: gl.constexpr):
    """[keys, tokens], from the [keys, 4] of one token or of four.

    Transposing a group's parts takes fewer instructions than a shuffle and a store for each token.
    """
    if len(parts) == 1:
        lanes = gl.reshape(parts[0], (64, 1, 2, 2))
    else:
        lanes = side_by_side(side_by_side(parts[0], parts[1]), side_by_side(parts[2], parts[3]))
        lanes = gl.convert_layout(gl.reshape(lanes, (64, 4, 2, 2)), _by_token(4))
    return gl.convert_layout(gl.sum(gl.sum(lanes, 3), 2), SCORES, assert_trivial=True)


@gluon.jit
def _score_span(
    q_tiles, tiles, scales, queries, keys, span, out, out_stride,
    HEADS: gl.constexpr, PAGE: gl.constexpr, BLOCK_H: gl.constexpr, TOKENS: gl.constexpr,
):  # fmt: skip
    STAGES: gl.constexpr = tiles.shape[0]
    BLOCK_K: gl.constexpr = tiles.shape[1]
    DIM: gl.constexpr = q_tiles.shape[1]
    PACKED: gl.constexpr = 2 if TOKENS > 1 and BLOCK_H <= 32 else 1  # tokens to a product
    KEEP: gl.constexpr = "evict_last" if TOKENS == 1 else ""  # in L2, for top-k
    COLUMNS: gl.constexpr = PACKED * BLOCK_H
    LOGITS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 32])
    SUMMED: gl.constexpr = min(TOKENS, 4)  # tokens that share a sum over lanes, and a store
    SCORES: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(2, _by_token(SUMMED)))
    PER_KEY: gl.constexpr = gl.SliceLayout(1, SCORES)

    table_row, first, end = span.table_row, span.first, span.end
    q = queries.q + span.token * queries.token_stride
    weights = queries.weights + span.token * queries.weights_stride
    counts, out_rows = (), ()
    for token in gl.static_range(0, TOKENS, SUMMED):
        tokens = span.token + token + gl.arange(0, SUMMED, gl.SliceLayout(0, SCORES))
        counts += (load_key_count(keys, tokens, True)[None, :],)
        out_rows += (out + tokens[None, :] * out_stride,)

    # Columns past the last head repeat it, with no weight.
    copied = gl.minimum(gl.arange(0, BLOCK_H, gl.SliceLayout(1, _COPY)), HEADS - 1)[:, None]
    q = q.to(gl.pointer_type(gl.float8e4nv)) + copied.to(gl.int64) * queries.head_stride
    q += gl.arange(0, DIM, gl.SliceLayout(0, _COPY))[None, :]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, LOGITS))
    heads = columns % BLOCK_H
    weights += columns // BLOCK_H * gl.cast(queries.weights_stride, gl.int64) + heads
    head_weights = ()
    for token in gl.static_range(TOKENS):
        async_load(q_tiles.slice(token * BLOCK_H, BLOCK_H), q)
        if token % PACKED == 0:
            head_weights += (gl.load(weights, heads < HEADS, 0.0),)
        q += queries.token_stride
        weights += queries.weights_stride

    first_pages = ()
    for stage in gl.static_range(STAGES):
        start = first + stage * BLOCK_K
        first_pages += (gl.load(table_row + start // PAGE, start < end, -1),)
    for stage in gl.static_range(STAGES - 1):
        start = first + stage * BLOCK_K
        _fetch(tiles.index(stage), scales.index(stage), keys, first_pages[stage], start, end, PAGE)
    next_page = first_pages[STAGES - 1]
    async_copy.wait_group(STAGES - 2)
    fence_async_shared()  # for the queries, which the tensor cores read from shared memory
    ready, free = 0, STAGES - 1
    zeros = gl.zeros([BLOCK_K, COLUMNS], gl.float32, LOGITS)
    for start in range(first, end, BLOCK_K):
        async_copy.wait_group(STAGES - 2)
        barrier()
        tile = tiles.index(ready).load(gl.DotOperandLayout(0, LOGITS, 4))
        scale = scales.index(ready).load(PER_KEY)
        pending = _multiply(tile, q_tiles, zeros, 0)

        ahead = start + (STAGES - 1) * BLOCK_K
        _fetch(tiles.index(free), scales.index(free), keys, next_page, ahead, end, PAGE)
        next_page = gl.load(table_row + (ahead + BLOCK_K) // PAGE, ahead + BLOCK_K < end, -1)
        page = gl.load(table_row + start // PAGE)
        parts = ()
        for token in gl.static_range(0, TOKENS, PACKED):
            if token + PACKED < TOKENS:
                following = _multiply(tile, q_tiles, zeros, (token + PACKED) * BLOCK_H)
                logits = warpgroup_mma_wait(1, deps=[pending])
                pending = following
            else:
                logits = warpgroup_mma_wait(0, deps=[pending])
            parts += _fold_tokens(logits, head_weights[token // PACKED], PACKED)
            if len(parts) == SUMMED:
                scores = _sum_lanes(parts, SCORES) * scale[:, None]
                scores = gl.where(is_present(keys, page), scores, float("-inf"))
                positions = start + gl.arange(0, BLOCK_K, PER_KEY)[:, None]
                seen = positions < counts[token // SUMMED]
                targets = out_rows[token // SUMMED] + positions
                gl.store(targets, scores, seen, eviction_policy=KEEP)
                parts = ()
        ready, free = gl.where(ready == STAGES - 1, 0, ready + 1), ready
    async_copy.wait_group(0)


@gluon.jit
def _multiply(tile, q_tiles, zeros, FIRST_HEAD: gl.constexpr):
    heads = q_tiles.slice(FIRST_HEAD, zeros.shape[1]).permute([1, 0])
    return warpgroup_mma(tile, heads, zeros, use_acc=False, is_async=True)


@gluon.jit
def _fold_tokens(logits, weights, TOKENS: gl.constexpr):
    """The [keys, 4] of each of a product's one or two tokens."""
    weights = gl.broadcast(weights[None, :], logits)[0]
    if TOKENS == 1:
        parts = (fold_terms(logits, weights, 4),)
    else:
        left, right = halves(logits)
        left_weights, right_weights = halves(weights)
        parts = (fold_terms(left, left_weights, 4), fold_terms(right, right_weights, 4))
    return parts


@gluon.jit(**BY_BATCH)
def hopper_scores_kernel(
    queries, keys, out, out_stride, arrivals, tokens, min_keys, min_span,
    HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr, BLOCK_H: gl.constexpr,
    BLOCK_K: gl.constexpr, GROUP: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """GROUP is 4 or 8. Where eight tokens cannot share their keys, four of them still may."""
    clear_arrivals(arrivals)
    shared, span = find_span(keys, tokens, min_keys, min_span, BLOCK_K, GROUP)
    shared_by_four = shared
    if GROUP > 4:  # noqa: SIM102 (this test is made at compile time)
        if not shared:
            shared_by_four, span = find_span(keys, tokens, min_keys, min_span, BLOCK_K, 4)
    q_tiles = gl.allocate_shared_memory(gl.float8e4nv, [GROUP * BLOCK_H, DIM], _TILE)
    tiles = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, BLOCK_K, DIM], _TILE)
    scales = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_K], VECTOR_LAYOUT)
    work = (q_tiles, tiles, scales, queries, keys, span, out, out_stride)
    if span.first < span.end:
        if shared:
            _score_span(*work, HEADS, PAGE, BLOCK_H, GROUP)
        elif GROUP > 4 and shared_by_four:
            _score_span(*work, HEADS, PAGE, BLOCK_H, 4)
        else:
            _score_span(*work, HEADS, PAGE, BLOCK_H, 1)
