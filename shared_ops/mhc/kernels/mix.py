"""mHC before a sublayer: a split-K projection to the logits, then everything that follows them.

A partial result is a row of BLOCK_L floats: the LOGITS products, then the sum of squares.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.runtime.triton_helpers import dot, inverse_root, round_to


class Streams(NamedTuple):
    data: Any
    token_stride: Any
    stream_stride: Any


class Logits(NamedTuple):
    partials: Any
    scale: Any
    base: Any
    norm_eps: Any


class Sizes(NamedTuple):
    """Compile-time sizes. Each `block_` one is the power of two that holds its namesake."""

    streams: int
    hidden: int
    logits: int
    splits: int
    block_streams: int
    block_hidden: int
    block_logits: int
    block_splits: int


@triton.jit
def _product(x, weights, acc):
    if x.dtype == tl.bfloat16:
        # As two bfloat16 terms, a weight keeps 16 bits and the products run on tensor cores.
        high = round_to(weights.to(tl.float32), tl.bfloat16)
        acc = dot(x, high, acc)
        if weights.dtype != tl.bfloat16:
            acc = dot(x, round_to(weights.to(tl.float32) - high.to(tl.float32), tl.bfloat16), acc)
    else:
        acc = dot(x.to(tl.float32), weights.to(tl.float32), acc)
    return acc


@triton.jit(do_not_specialize=("tokens",))
def mhc_project(
    streams, fn, partials, tokens, fn_stride,
    HIDDEN: tl.constexpr, LOGITS: tl.constexpr, SPLITS: tl.constexpr, SPLIT_SIZE: tl.constexpr,
    BLOCK_L: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program takes a block of tokens, and one split of one stream."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    split, logit = tl.program_id(1), tl.arange(0, BLOCK_L)[None, :]
    each: tl.constexpr = (HIDDEN + SPLIT_SIZE - 1) // SPLIT_SIZE
    stream, start = (split // each).to(tl.int64), (split % each) * SPLIT_SIZE
    values = streams.data + token * streams.token_stride + stream * streams.stream_stride
    fn += logit.to(tl.int64) * fn_stride + stream * HIDDEN
    products = tl.zeros((BLOCK_T, BLOCK_L), tl.float32)
    squares = tl.zeros((BLOCK_T, BLOCK_K), tl.float32)
    for offset in range(0, min(SPLIT_SIZE, HIDDEN), BLOCK_K):
        column = start + offset + tl.arange(0, BLOCK_K)
        real = column < HIDDEN
        x = tl.load(values + column[None, :], (token < tokens) & real[None, :], other=0.0)
        weights = tl.load(fn + column[:, None], (logit < LOGITS) & real[:, None], other=0.0)
        products = _product(x, weights, products)
        squares += x.to(tl.float32) * x.to(tl.float32)
    result = tl.where(logit == LOGITS, tl.sum(squares, 1)[:, None], products)
    tl.store(partials + (token * SPLITS + split) * BLOCK_L + logit, result, token < tokens)


@triton.jit
def _logits(logits, token, live, part, index, real, SIZES: tl.constexpr):
    """[tokens, indices] of one part's logits: merged, normed, scaled and shifted."""
    split = tl.arange(0, SIZES.block_splits)[None, :]
    rows = logits.partials + (token[:, None] * SIZES.splits + split) * SIZES.block_logits
    stored = live[:, None] & (split < SIZES.splits)
    squares = tl.sum(tl.load(rows + SIZES.logits, stored, other=0.0), 1)
    wanted = stored[:, :, None] & real[None, None, :]
    products = tl.sum(tl.load(rows[:, :, None] + index[None, None, :], wanted, other=0.0), 1)
    mean_square = squares / (SIZES.streams * SIZES.hidden)
    normed = products * inverse_root(mean_square, logits.norm_eps)[:, None]
    base = tl.load(logits.base + index, real, other=0.0).to(tl.float32)
    return normed * tl.load(logits.scale + part).to(tl.float32) + base[None, :]


@triton.jit
def _sinkhorn(logits, real, eps, iterations):
    """Of [tokens, rows, columns]. Entries outside `real` stay zero."""
    logits = tl.where(real, logits, float("-inf"))
    comb = tl.exp(logits - tl.max(logits, 2)[:, :, None])
    comb = tl.where(real, comb / tl.sum(comb, 2)[:, :, None] + eps, 0.0)
    comb /= tl.sum(comb, 1)[:, None, :] + eps
    for _ in range(1, iterations):
        comb /= tl.sum(comb, 2)[:, :, None] + eps
        comb /= tl.sum(comb, 1)[:, None, :] + eps
    return comb


@triton.jit
def _post_and_comb(logits, post, comb, token, tokens, eps, iterations, SIZES: tl.constexpr):
    S: tl.constexpr = SIZES.streams
    BLOCK_S: tl.constexpr = SIZES.block_streams
    live, stream = token < tokens, tl.arange(0, BLOCK_S)
    gains = 2 * tl.sigmoid(_logits(logits, token, live, 1, S + stream, stream < S, SIZES))
    tl.store(post + token[:, None] * S + stream, gains, live[:, None] & (stream < S))

    cell = tl.arange(0, BLOCK_S * BLOCK_S)
    row, column = cell // BLOCK_S, cell % BLOCK_S
    index, real = row * S + column, (row < S) & (column < S)
    square = _logits(logits, token, live, 2, 2 * S + index, real, SIZES)
    square = tl.reshape(square, (token.shape[0], BLOCK_S, BLOCK_S))
    square = _sinkhorn(square, tl.reshape(real, (1, BLOCK_S, BLOCK_S)), eps, iterations)
    square = tl.reshape(square, (token.shape[0], BLOCK_S * BLOCK_S))
    tl.store(comb + token[:, None] * (S * S) + index, square, live[:, None] & real)


@triton.jit
def _collapse(streams, logits, norm_weight, out, token, eps, SIZES: tl.constexpr):
    S: tl.constexpr = SIZES.streams
    HIDDEN: tl.constexpr = SIZES.hidden
    alone, stream = token + tl.arange(0, 1), tl.arange(0, SIZES.block_streams)
    pre = tl.sigmoid(_logits(logits, alone, alone >= 0, 0, stream, stream < S, SIZES)) + eps
    column = tl.arange(0, SIZES.block_hidden)
    values = streams.data + token * streams.token_stride + column
    x = tl.zeros(column.shape, tl.float32)
    for i in tl.static_range(S):
        share = tl.sum(tl.where(stream[None, :] == i, pre, 0.0))
        x += share * tl.load(values, column < HIDDEN, other=0.0).to(tl.float32)
        values += streams.stream_stride
    if norm_weight is not None:
        x *= inverse_root(tl.sum(x * x) / HIDDEN, logits.norm_eps)
        x *= tl.load(norm_weight + column, column < HIDDEN, other=0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + column, round_to(x, out.dtype.element_ty), column < HIDDEN)


@triton.jit(do_not_specialize=("tokens", "sinkhorn_programs", "iterations"))
def mhc_mix(
    streams, logits, norm_weight, out, post, comb, tokens, sinkhorn_programs, eps, iterations,
    SIZES: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """The first programs iterate on a block of tokens each. The others each sum a token's streams.

    The iteration is a long chain on few values, so it runs beside the sums instead of before them.
    """
    program = tl.program_id(0).to(tl.int64)
    if program >= sinkhorn_programs:
        token = program - sinkhorn_programs
        _collapse(streams, logits, norm_weight, out, token, eps, SIZES)
    elif post is not None:
        block = program * BLOCK_T + tl.arange(0, BLOCK_T)
        _post_and_comb(logits, post, comb, block, tokens, eps, iterations, SIZES)
