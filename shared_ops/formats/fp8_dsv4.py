"""DeepSeek V4's pages, of 584 bytes for each row of 512 values.

First come all the rows, 576 bytes each: 448 e4m3 values, then the last 64 in bfloat16. Then come
8 bytes for each row: a scale 2^(byte − 127) for each 64 of its e4m3 values, and one of padding.
The cache is uint8 [pages, page_size, 584], but `kv[page, i]` is not row i.
"""

import torch

from shared_ops.formats.page import LATENT_DIM, ROPE_DIM, DeviceCode, PageFormat
from shared_ops.runtime.devices import triton_version

SCALE_GROUP = 64
_CODES = LATENT_DIM - ROPE_DIM
_VALUE_BYTES = _CODES + 2 * ROPE_DIM
_SCALE_BYTES = 8
_GROUPS = _CODES // SCALE_GROUP
_SMALLEST_AMAX = 1e-4  # a group is scaled as if its largest magnitude were at least this
_NAN_SCALE = 255


def _views(kv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes of the values and of the scales, both indexed by page and row."""
    page_size = kv.shape[1]
    values, scales = kv.flatten(1).tensor_split([page_size * _VALUE_BYTES], 1)
    return values.unflatten(1, (page_size, -1)), scales.unflatten(1, (page_size, -1))


def exponents_for(amax: torch.Tensor) -> torch.Tensor:
    """The byte of the least power of two that brings `amax` within 448, which is 0.875 × 2⁹."""
    mantissa, exponent = torch.frexp(amax)
    exponents = exponent + (mantissa > 0.875) + (127 - 9)
    return exponents.where(amax.isfinite(), _NAN_SCALE).to(torch.uint8)


def scales_of(exponents: torch.Tensor) -> torch.Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def _read(kv: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    stored, exponents = (part[pages, rows].contiguous() for part in _views(kv))
    codes = stored[..., :_CODES].view(torch.float8_e4m3fn).float()
    scaled = codes.unflatten(-1, (_GROUPS, SCALE_GROUP)) * scales_of(exponents)[..., :_GROUPS, None]
    return torch.cat([scaled.flatten(-2), stored[..., _CODES:].view(torch.bfloat16).float()], -1)


def _write(kv: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    groups = values[:, :_CODES].float().unflatten(-1, (_GROUPS, SCALE_GROUP))
    exponents = exponents_for(groups.abs().amax(-1).clamp_min(_SMALLEST_AMAX))
    codes = (groups / scales_of(exponents)[..., None]).to(torch.float8_e4m3fn).flatten(1)
    fields = (codes, values[:, _CODES:].bfloat16())
    stored, scales = _views(kv)
    stored[pages, rows] = torch.cat([field.contiguous().view(torch.uint8) for field in fields], -1)
    scales[pages, rows] = torch.nn.functional.pad(exponents, (0, _SCALE_BYTES - _GROUPS))


_device_code = None
if triton_version():
    import triton
    import triton.language as tl

    from shared_ops.formats.addressing import load_bfloat16, load_e4m3_pairs
    from shared_ops.runtime.e4m3 import encode_e4m3, power_of_two_scale
    from shared_ops.runtime.triton_helpers import round_to

    _GROUP, _ROPE_AT = tl.constexpr(SCALE_GROUP), tl.constexpr(_CODES)
    _VALUES_SIZE, _SCALES_SIZE = tl.constexpr(_VALUE_BYTES), tl.constexpr(_SCALE_BYTES)
    _LEAST_AMAX, _NAN = tl.constexpr(_SMALLEST_AMAX), tl.constexpr(_NAN_SCALE)

    @triton.jit
    def locate_parts(cache, rows):
        index = rows.index.to(tl.int64)
        scales = rows.page + cache.PAGE_SIZE * _VALUES_SIZE
        return rows.page + index * _VALUES_SIZE, scales + index * _SCALES_SIZE

    @triton.jit
    def scale_of(exponent):
        """Two bytes stand for no normal float32: 0 for 2⁻¹²⁷, and 255 for NaN."""
        special = (exponent == 0) | (exponent == _NAN)
        return ((exponent << 23) | tl.where(special, 1 << 22, 0)).to(tl.float32, bitcast=True)

    @triton.jit
    def _load_values(cache, rows, FIRST: tl.constexpr, WIDTH: tl.constexpr, dtype: tl.constexpr):
        tl.static_assert(WIDTH == _GROUP)
        start, _ = locate_parts(cache, rows)
        if FIRST < _ROPE_AT:
            values = load_e4m3_pairs(start + FIRST, rows.valid, WIDTH)
        else:
            values = load_bfloat16(start + _ROPE_AT, rows.valid, WIDTH, dtype)
        return values

    @triton.jit
    def _load_scales(cache, rows, FIRST: tl.constexpr):
        if FIRST < _ROPE_AT:
            # Four scales at a time, since an asynchronous copy moves no less.
            words = locate_parts(cache, rows)[1].to(tl.pointer_type(tl.int32))
            word = tl.load(words + FIRST // _GROUP // 4, mask=rows.valid, other=0)
            scales = scale_of((word >> (FIRST // _GROUP % 4 * 8)) & 0xFF)
        else:
            scales = tl.full(rows.valid.shape, 1.0, tl.float32)
        return scales

    @triton.jit
    def _store_row(cache, row, latent, rope, LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr):
        start, scales = locate_parts(cache, row)
        groups, lanes = tl.arange(0, _SCALES_SIZE), tl.arange(0, _GROUP)
        is_fp8 = groups < _ROPE_AT // _GROUP
        dims = groups[:, None] * _GROUP + lanes[None, :]
        values = tl.load(latent + dims).to(tl.float32)
        # The maximum skips NaN, which the reference's scale keeps.
        amax = tl.max(tl.where(values != values, float("inf"), tl.abs(values)), 1)
        scale = power_of_two_scale(tl.maximum(amax, _LEAST_AMAX))
        exponents = tl.where(amax == float("inf"), _NAN, scale.to(tl.int32, bitcast=True) >> 23)
        codes = encode_e4m3(tl.div_rn(values, scale_of(exponents)[:, None]), cache.NATIVE_E4M3)
        tl.store(start + dims, codes, mask=is_fp8[:, None])
        tl.store(scales + groups, tl.where(is_fp8, exponents, 0).to(tl.uint8))

        turned = tl.load(latent + _ROPE_AT + lanes).to(tl.float32)
        target = (start + _ROPE_AT).to(tl.pointer_type(tl.bfloat16))
        tl.store(target + lanes, round_to(turned, tl.bfloat16))

    _device_code = DeviceCode(_load_values, _load_scales, _store_row)

FP8_DSV4 = PageFormat(
    name="fp8_dsv4",
    read=_read,
    write=_write,
    device_code=_device_code,
    dtype=torch.uint8,
    row_size=_VALUE_BYTES + _SCALE_BYTES,
    widths=(LATENT_DIM,),
    scale_group=SCALE_GROUP,
    alignment=4,
    whole_rows=False,
)
