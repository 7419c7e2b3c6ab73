"""Reading rows out of the latent cache. A program decodes a block of them, through their format."""

import triton
import triton.language as tl

from shared_ops.formats.addressing import locate, narrow
from shared_ops.runtime.e4m3 import decode_e4m3
from shared_ops.sparse_mla.kernels.common import LATENT, ROPE


@triton.jit
def _decoded(cache, values):
    if values.dtype == tl.uint16:
        codes = tl.interleave(values.to(tl.uint8), (values >> 8).to(tl.uint8))
        values = decode_e4m3(codes, cache.NATIVE_E4M3)
    return values


@triton.jit(do_not_specialize=["count"])
def mla_cache_read(
    cache, out, out_stride, count,
    HAS_ROPE: tl.constexpr, BLOCK_N: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = out.dtype.element_ty
    wanted = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    slots = tl.load(cache.indices + wanted * cache.indices_stride, mask=wanted < count, other=-1)
    rows = locate(cache, slots)
    # All loads come first: behind a store that might alias it, each would wait for memory in turn.
    tiles, scales = (), ()
    for first in tl.static_range(0, LATENT, TILE_WIDTH):
        tiles += (cache.format.load_values(cache, rows, first, TILE_WIDTH, dtype),)
        if cache.format.load_scales is not None:
            scales += (cache.format.load_scales(cache, rows, first),)
    if HAS_ROPE:
        rope = cache.format.load_values(cache, rows, LATENT, ROPE, dtype)

    targets, exists = out + wanted[:, None] * out_stride, (wanted < count)[:, None]
    for i in tl.static_range(len(tiles)):
        values = _decoded(cache, tiles[i])
        if cache.format.load_scales is not None:
            values = narrow(values.to(tl.float32) * scales[i][:, None], dtype)
        tl.store(targets + i * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[None, :], values, mask=exists)
    if HAS_ROPE:
        tl.store(targets + LATENT + tl.arange(0, ROPE)[None, :], rope, mask=exists)
