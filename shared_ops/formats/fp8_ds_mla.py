"""Rows of 656 bytes: the 528 of an `fp8_nope` row, then 64 bfloat16 of rope.

A row without rope keeps zeros in its place.
"""

import torch

from shared_ops.formats import fp8_nope
from shared_ops.formats.page import LATENT_DIM, ROPE_DIM, DeviceCode, PageFormat
from shared_ops.runtime.devices import triton_version

ROPE_OFFSET = fp8_nope.ROW_SIZE


def _read(kv: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    latent = fp8_nope.FP8_NOPE.read(kv[..., :ROPE_OFFSET], pages, rows)
    rope = kv[pages, rows, ROPE_OFFSET:].contiguous().view(torch.bfloat16)
    return torch.cat([latent, rope.float()], -1)


def write_rope(
    kv: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor, values: torch.Tensor
) -> None:
    rope = values.new_zeros((len(values), ROPE_DIM), dtype=torch.bfloat16)
    rope[:, : values.shape[1] - LATENT_DIM] = values[:, LATENT_DIM:]
    kv[pages, rows, ROPE_OFFSET:] = rope.view(torch.uint8)


def _write(kv: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    fp8_nope.write_latent(kv, pages, rows, values)
    write_rope(kv, pages, rows, values)


_device_code = None
if triton_version():
    import triton
    import triton.language as tl

    from shared_ops.formats.addressing import load_bfloat16
    from shared_ops.formats.fp8_nope import (
        device_scales_for,
        load_scales,
        load_values,
        store_latent,
    )
    from shared_ops.runtime.triton_helpers import round_to

    _LATENT, _ROPE = tl.constexpr(LATENT_DIM), tl.constexpr(ROPE_DIM)
    _ROPE_AT = tl.constexpr(ROPE_OFFSET)

    @triton.jit
    def _load_values(cache, rows, FIRST: tl.constexpr, WIDTH: tl.constexpr, dtype: tl.constexpr):
        if FIRST < _LATENT:
            values = load_values(cache, rows, FIRST, WIDTH, dtype)
        else:
            values = load_bfloat16(rows.start + _ROPE_AT, rows.valid, WIDTH, dtype)
        return values

    @triton.jit
    def store_with_rope(cache, row, latent, rope, ROPE_DIM: tl.constexpr, SCALES_FOR: tl.constexpr):
        rope_dims = tl.arange(0, _ROPE)
        turned = tl.zeros([_ROPE], tl.float32)
        if ROPE_DIM > 0:  # before any store, so that its wait for memory overlaps the latent's
            turned = tl.load(rope + rope_dims).to(tl.float32)
        store_latent(cache, row, latent, SCALES_FOR)
        target = (row.start + _ROPE_AT).to(tl.pointer_type(tl.bfloat16))
        tl.store(target + rope_dims, round_to(turned, tl.bfloat16))

    @triton.jit
    def _store_row(cache, row, latent, rope, LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr):
        store_with_rope(cache, row, latent, rope, ROPE_DIM, device_scales_for)

    _device_code = DeviceCode(_load_values, load_scales, _store_row)

FP8_DS_MLA = PageFormat(
    name="fp8_ds_mla",
    read=_read,
    write=_write,
    device_code=_device_code,
    dtype=torch.uint8,
    row_size=ROPE_OFFSET + 2 * ROPE_DIM,
    widths=(LATENT_DIM, LATENT_DIM + ROPE_DIM),
    scale_group=fp8_nope.SCALE_GROUP,
    alignment=4,
)
