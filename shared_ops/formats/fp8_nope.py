"""Rows of 528 bytes: 512 e4m3 values, then a float32 scale for each 128. They have no rope."""

from collections.abc import Callable

import torch

from shared_ops.formats.page import LATENT_DIM, DeviceCode, PageFormat
from shared_ops.runtime.devices import triton_version

SCALE_GROUP = 128
SCALES_OFFSET = LATENT_DIM
ROW_SIZE = SCALES_OFFSET + 4 * (LATENT_DIM // SCALE_GROUP)

# A group's scale is its largest magnitude, at least _SMALLEST_AMAX, times _SCALE_PER_AMAX.
_SCALE_PER_AMAX = 1 / 448
_SMALLEST_AMAX = 1e-20


def _read(kv: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    stored = kv[pages, rows].contiguous()
    values = stored[..., :SCALES_OFFSET].view(torch.float8_e4m3fn).float()
    scales = stored[..., SCALES_OFFSET:].view(torch.float32)
    return (values.unflatten(-1, (-1, SCALE_GROUP)) * scales[..., None]).flatten(-2)


def _scales_for(amax: torch.Tensor) -> torch.Tensor:
    return amax.clamp_min(_SMALLEST_AMAX) * _SCALE_PER_AMAX


def write_latent(
    kv: torch.Tensor,
    pages: torch.Tensor,
    rows: torch.Tensor,
    values: torch.Tensor,
    scales_for: Callable[[torch.Tensor], torch.Tensor] = _scales_for,
) -> None:
    """Fills the first 528 bytes of the rows. `scales_for` takes each group's largest magnitude."""
    groups = values[:, :LATENT_DIM].float().unflatten(-1, (-1, SCALE_GROUP))
    scales = scales_for(groups.abs().amax(-1, keepdim=True))
    codes = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    fields = (codes.flatten(1), scales.flatten(1))
    stored = torch.cat([field.contiguous().view(torch.uint8) for field in fields], -1)
    kv[pages, rows, :ROW_SIZE] = stored


_device_code = None
if triton_version():
    import triton
    import triton.language as tl

    from shared_ops.formats.addressing import load_e4m3_pairs
    from shared_ops.runtime.e4m3 import encode_e4m3

    _LATENT, _GROUP = tl.constexpr(LATENT_DIM), tl.constexpr(SCALE_GROUP)
    _SCALES_AT = tl.constexpr(SCALES_OFFSET)
    _PER_AMAX, _LEAST_AMAX = tl.constexpr(_SCALE_PER_AMAX), tl.constexpr(_SMALLEST_AMAX)

    @triton.jit
    def load_values(cache, rows, FIRST: tl.constexpr, WIDTH: tl.constexpr, dtype: tl.constexpr):
        return load_e4m3_pairs(rows.start + FIRST, rows.valid, WIDTH)

    @triton.jit
    def load_scales(cache, rows, FIRST: tl.constexpr):
        scales = (rows.start + _SCALES_AT).to(tl.pointer_type(tl.float32))
        return tl.load(scales + FIRST // _GROUP, mask=rows.valid, other=0.0)

    @triton.jit
    def store_latent(cache, row, latent, SCALES_FOR: tl.constexpr):
        groups = tl.arange(0, _LATENT // _GROUP)
        dims = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
        values = tl.load(latent + dims).to(tl.float32)
        scales = SCALES_FOR(tl.max(tl.abs(values), 1))
        # The maximum skips NaN, which the reference's scale keeps.
        scales += tl.sum(tl.where(values != values, values, 0.0), 1)
        codes = encode_e4m3(tl.div_rn(values, scales[:, None]), cache.NATIVE_E4M3)
        tl.store(row.start + dims, codes)
        tl.store((row.start + _SCALES_AT).to(tl.pointer_type(tl.float32)) + groups, scales)

    @triton.jit
    def device_scales_for(amax):
        return tl.maximum(amax, _LEAST_AMAX) * _PER_AMAX

    @triton.jit
    def _store_row(cache, row, latent, rope, LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr):
        store_latent(cache, row, latent, device_scales_for)

    _device_code = DeviceCode(load_values, load_scales, _store_row)

FP8_NOPE = PageFormat(
    name="fp8_nope",
    read=_read,
    write=write_latent,
    device_code=_device_code,
    dtype=torch.uint8,
    row_size=ROW_SIZE,
    widths=(LATENT_DIM,),
    scale_group=SCALE_GROUP,
    alignment=4,
)
