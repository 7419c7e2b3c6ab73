"""Rounding rows to e4m3 with a power-of-two scale each."""

import triton
import triton.language as tl

from shared_ops.formats.index_page import SMALLEST_PEAK, locate_keys
from shared_ops.runtime.e4m3 import encode_e4m3, power_of_two_scale

_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)


@triton.jit
def round_rows(x, NATIVE: tl.constexpr):
    x = x.to(tl.float32)
    size = tl.abs(x)
    peak = tl.max(tl.where(size == size, size, float("inf")), 1)
    finite = peak < float("inf")
    scale = power_of_two_scale(tl.where(finite, tl.maximum(peak, _SMALLEST_PEAK), 1.0))
    codes = encode_e4m3(tl.where(finite[:, None], x * (1.0 / scale)[:, None], 0.0), NATIVE)
    return codes, tl.where(finite, scale, float("nan"))


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    x, weights, values, scales, rows, heads, x_stride, x_head_stride, weights_stride,
    DIM: tl.constexpr, NATIVE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. `weights`, unless None, multiply the scales."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    token, head = row // heads, row % heads
    dims = tl.arange(0, BLOCK_D)[None, :]
    inside = (row < rows)[:, None] & (dims < DIM)
    source = x + token * x_stride + head * x_head_stride
    codes, scale = round_rows(tl.load(source[:, None] + dims, inside, 0.0), NATIVE)
    if weights is not None:
        scale *= tl.load(weights + token * weights_stride + head, row < rows).to(tl.float32)
    tl.store(values + row[:, None] * DIM + dims, codes, inside)
    tl.store(scales + row, scale, row < rows)


@triton.jit
def store_keys(
    k, cache, slot, pages, page_stride, PAGE: tl.constexpr, DIM: tl.constexpr, NATIVE: tl.constexpr
):
    """k is [rows, columns], zero past DIM. A slot outside the cache is skipped."""
    page, in_page = slot.to(tl.int64) // PAGE, slot % PAGE
    kept = (slot >= 0) & (page < pages)
    dims = tl.arange(0, k.shape[1])[None, :]
    codes, scale = round_rows(k, NATIVE)
    key_at, scale_at = locate_keys(cache + page * page_stride, in_page, PAGE, DIM)
    tl.store(key_at[:, None] + dims, codes, kept[:, None] & (dims < DIM))
    tl.store(scale_at, scale, kept)


@triton.jit(do_not_specialize=["tokens", "pages"], do_not_specialize_on_alignment=["slots"])
def write_index_cache_kernel(
    k, cache, slots, tokens, pages, k_stride, page_stride,
    PAGE: tl.constexpr, DIM: tl.constexpr, NATIVE: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    slot = tl.load(slots + token, token < tokens, -1)
    dims = tl.arange(0, BLOCK_D)[None, :]
    keys = tl.load(
        k + token[:, None] * k_stride + dims, (token < tokens)[:, None] & (dims < DIM), 0.0
    )
    store_keys(keys, cache, slot, pages, page_stride, PAGE, DIM, NATIVE)
