"""The queries' product and rope, and the rows' norm, rope and cache write, in one launch.

The first programs each take a token's row. The others take a tile of tokens, one head, and either
a tile of its latent channels or its rope.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.formats.addressing import locate
from shared_ops.rope.kernels.rope import norm_and_rope
from shared_ops.runtime.triton_helpers import dot, inverse_root, round_to


class Heads(NamedTuple):
    start: Any
    token_stride: Any
    head_stride: Any


@triton.jit
def _turn(source, target, token, exists, positions, rope, PAIRS: tl.constexpr):
    """All are [tokens, 1], and the first two point to the values that rope turns."""
    dims = tl.arange(0, 2 * PAIRS)[None, :]
    position = tl.load(positions + token, exists, 0).to(tl.int64)
    x = tl.load(source + dims, exists, 0.0).to(tl.float32)
    x = norm_and_rope(x, position, rope, 2 * PAIRS, PAIRS, False)
    tl.store(target + dims, round_to(x, target.dtype.element_ty), exists)


@triton.jit
def _cache_row(
    token, source, scratch, cache, norm_weight, norm_eps, positions, rope,
    LATENT: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    dims = tl.arange(0, LATENT)
    row = locate(cache, tl.load(cache.indices + token * cache.indices_stride))
    x, weight = tl.load(source + dims).to(tl.float32), tl.load(norm_weight + dims).to(tl.float32)
    if PAIRS > 0:
        at = tl.full((1, 1), LATENT, tl.int64)
        _turn(source + at, scratch + at, token + at * 0, at > 0, positions, rope, PAIRS)
    x *= inverse_root(tl.sum(x * x) / LATENT, norm_eps) * weight
    tl.store(scratch + dims, round_to(x, scratch.dtype.element_ty))
    tl.debug_barrier()  # a format reads its row from memory, each value by any thread
    if row.valid:
        cache.format.store_row(cache, row, scratch, scratch + LATENT, LATENT, 2 * PAIRS)


@triton.jit
def _product(q, weights, weights_stride, exists, NOPE: tl.constexpr, BLOCK_K: tl.constexpr):
    """q points to [tokens, 1] rows, and `weights` to [1, channels] columns."""
    result = tl.zeros((q.shape[0], weights.shape[1]), tl.float32)
    for first in tl.static_range(0, NOPE, BLOCK_K):
        dims = first + tl.arange(0, BLOCK_K)
        x = tl.load(q + dims[None, :], exists & (dims < NOPE)[None, :], 0.0)
        w = tl.load(weights + dims[:, None] * weights_stride, (dims < NOPE)[:, None], 0.0)
        result = dot(x, w, result)
    return result


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["positions"])
def prepare_latent_inputs_kernel(
    q, weights, weights_head_stride, weights_stride, weights_latent_stride, out,
    rows, rows_stride, scratch, cache, norm_weight, norm_eps, positions, rope, tokens,
    HEADS: tl.constexpr, NOPE: tl.constexpr, LATENT: tl.constexpr, PAIRS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = LATENT + 2 * PAIRS
    PARTS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0).to(tl.int64)
    if program < tokens:
        source, target = rows + program * rows_stride, scratch + program * WIDTH
        _cache_row(
            program, source, target, cache, norm_weight, norm_eps, positions, rope, LATENT, PAIRS
        )
    else:
        tile = program - tokens
        first, head = tile % PARTS * BLOCK_N, tile // PARTS % HEADS
        token = tile // (PARTS * HEADS) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
        exists = token < tokens
        query = q.start + token * q.token_stride + head * q.head_stride
        result = out.start + token * out.token_stride + head * out.head_stride + first
        if first < LATENT:
            dims = tl.arange(0, BLOCK_N)[None, :]
            columns = weights + head * weights_head_stride + (first + dims) * weights_latent_stride
            product = _product(query, columns, weights_stride, exists, NOPE, BLOCK_K)
            tl.store(result + dims, round_to(product, result.dtype.element_ty), exists)
        elif PAIRS > 0:
            _turn(query + NOPE, result, token, exists, positions, rope, PAIRS)
