"""Writing tokens into the latent cache. A program stores one token, through its format."""

import triton
import triton.language as tl

from shared_ops.formats.addressing import locate


@triton.jit
def mla_cache_write(
    latent, rope, cache, latent_stride, rope_stride,
    LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = locate(cache, tl.load(cache.indices + token * cache.indices_stride))
    if row.valid:
        latent, rope = latent + token * latent_stride, rope + token * rope_stride
        cache.format.store_row(cache, row, latent, rope, LATENT_DIM, ROPE_DIM)
