"""`fp8_ds_mla` rows, written with scales that are powers of two. Either format reads them.

vLLM's own writer makes such rows, and FlashMLA on Blackwell reads no others rightly.
"""

from dataclasses import replace

import torch

from shared_ops.formats.fp8_ds_mla import FP8_DS_MLA, write_rope
from shared_ops.formats.fp8_dsv4 import exponents_for, scales_of
from shared_ops.formats.fp8_nope import write_latent

_SMALLEST_AMAX = 448 * 2.0**-13  # the least scale is 1e-4, rounded up


def _scales_for(amax: torch.Tensor) -> torch.Tensor:
    return scales_of(exponents_for(amax.clamp_min(_SMALLEST_AMAX)))


def _write(kv: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    write_latent(kv, pages, rows, values, _scales_for)
    write_rope(kv, pages, rows, values)


_device_code = None
if FP8_DS_MLA.device_code:
    import triton
    import triton.language as tl

    from shared_ops.formats.fp8_ds_mla import store_with_rope
    from shared_ops.runtime.e4m3 import power_of_two_scale

    _LEAST_AMAX = tl.constexpr(_SMALLEST_AMAX)

    @triton.jit
    def _device_scales_for(amax):
        scales = power_of_two_scale(tl.maximum(amax, _LEAST_AMAX))
        return tl.where(amax == float("inf"), float("nan"), scales)

    @triton.jit
    def _store_row(cache, row, latent, rope, LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr):
        store_with_rope(cache, row, latent, rope, ROPE_DIM, _device_scales_for)

    _device_code = FP8_DS_MLA.device_code._replace(store_row=_store_row)

FP8_DS_MLA_POW2 = replace(
    FP8_DS_MLA, name="fp8_ds_mla_pow2", write=_write, device_code=_device_code
)
