"""Rows of 656 bytes: 512 e4m3 values, a float32 scale for each 128, and 64 bfloat16 of rope.

A row without rope keeps zeros in its place.
"""

import torch

from shared_ops.formats.page import LATENT_DIM, ROPE_DIM, DeviceCode, PageFormat
from shared_ops.runtime.devices import triton_version

SCALE_GROUP = 128
SCALES_OFFSET = LATENT_DIM
ROPE_OFFSET = SCALES_OFFSET + 4 * (LATENT_DIM // SCALE_GROUP)

# A group's scale is its largest magnitude, at least _SMALLEST_AMAX, times _SCALE_PER_AMAX.
_SCALE_PER_AMAX = 1 / 448
_SMALLEST_AMAX = 1e-20


def _read(kv: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    stored = kv[pages, rows].contiguous()
    values = stored[..., :SCALES_OFFSET].view(torch.float8_e4m3fn).float()
    scales = stored[..., SCALES_OFFSET:ROPE_OFFSET].view(torch.float32)
    latent = values.unflatten(-1, (-1, SCALE_GROUP)) * scales[..., None]
    rope = stored[..., ROPE_OFFSET:].view(torch.bfloat16)
    return torch.cat([latent.flatten(-2), rope.float()], -1)


def _write(kv: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    values = torch.nn.functional.pad(values, (0, LATENT_DIM + ROPE_DIM - values.shape[1]))
    groups = values[:, :LATENT_DIM].float().unflatten(-1, (-1, SCALE_GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(_SMALLEST_AMAX) * _SCALE_PER_AMAX
    codes = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    fields = (codes.flatten(1), scales.flatten(1), values[:, LATENT_DIM:].bfloat16())
    kv[pages, rows] = torch.cat([field.contiguous().view(torch.uint8) for field in fields], -1)


_device_code = None
if triton_version():
    import triton
    import triton.language as tl

    from shared_ops.runtime.e4m3 import decode_e4m3, encode_e4m3
    from shared_ops.runtime.triton_helpers import round_to

    _LATENT, _ROPE = tl.constexpr(LATENT_DIM), tl.constexpr(ROPE_DIM)
    _GROUP = tl.constexpr(SCALE_GROUP)
    _SCALES_AT, _ROPE_AT = tl.constexpr(SCALES_OFFSET), tl.constexpr(ROPE_OFFSET)
    _PER_AMAX, _LEAST_AMAX = tl.constexpr(_SCALE_PER_AMAX), tl.constexpr(_SMALLEST_AMAX)

    @triton.jit
    def _load_values(cache, rows, FIRST: tl.constexpr, WIDTH: tl.constexpr, dtype: tl.constexpr):
        dims, valid = tl.arange(0, WIDTH)[None, :], rows.valid[:, None]
        if FIRST < _LATENT:
            codes = tl.load(rows.start[:, None] + FIRST + dims, mask=valid, other=0)
            values = round_to(decode_e4m3(codes, cache.NATIVE_E4M3).to(tl.float32), dtype)
        else:
            rope = (rows.start + _ROPE_AT).to(tl.pointer_type(tl.bfloat16))
            values = tl.load(rope[:, None] + dims, mask=valid, other=0.0)
            if dtype != tl.bfloat16:
                # An infinity could give a logit of −inf, which would drop the row in silence.
                wide = values.to(tl.float32)
                values = tl.where(tl.abs(wide) > 65504.0, float("nan"), wide).to(dtype)
        return values

    @triton.jit
    def _load_scales(cache, rows, FIRST: tl.constexpr):
        scales = (rows.start + _SCALES_AT).to(tl.pointer_type(tl.float32))
        return tl.load(scales + FIRST // _GROUP, mask=rows.valid, other=0.0)

    @triton.jit
    def _store_row(cache, row, latent, rope, LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr):
        groups = tl.arange(0, _LATENT // _GROUP)
        dims = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
        values = tl.load(latent + dims).to(tl.float32)
        scales = tl.maximum(tl.max(tl.abs(values), 1), _LEAST_AMAX) * _PER_AMAX
        # The maximum skips NaN, and readers look for it in the scale alone.
        scales += tl.sum(tl.where(values != values, values, 0.0), 1)
        codes = encode_e4m3(tl.div_rn(values, scales[:, None]), cache.NATIVE_E4M3)
        tl.store(row.start + dims, codes)
        tl.store((row.start + _SCALES_AT).to(tl.pointer_type(tl.float32)) + groups, scales)

        rope_dims = tl.arange(0, _ROPE)
        turned = tl.zeros([_ROPE], tl.float32)
        if ROPE_DIM > 0:
            turned = tl.load(rope + rope_dims).to(tl.float32)
        target = (row.start + _ROPE_AT).to(tl.pointer_type(tl.bfloat16))
        tl.store(target + rope_dims, round_to(turned, tl.bfloat16))

    _device_code = DeviceCode(_load_values, _load_scales, _store_row)

FP8_DS_MLA = PageFormat(
    name="fp8_ds_mla",
    read=_read,
    write=_write,
    device_code=_device_code,
    dtype=torch.uint8,
    row_size=ROPE_OFFSET + 2 * ROPE_DIM,
    widths=(LATENT_DIM, LATENT_DIM + ROPE_DIM),
    scale_group=SCALE_GROUP,
    alignment=4,
)
