"""Rows as the model computes them: the latent values, then the rope, in its dtype."""

import torch

from shared_ops.formats.page import DeviceCode, PageFormat
from shared_ops.runtime.devices import triton_version


def _read(kv: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return kv[pages, rows].float()


def _write(kv: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    kv[pages, rows] = values


_device_code = None
if triton_version():
    import triton
    import triton.language as tl

    @triton.jit
    def _load_values(cache, rows, FIRST: tl.constexpr, WIDTH: tl.constexpr, dtype: tl.constexpr):
        values = rows.start[:, None] + FIRST + tl.arange(0, WIDTH)[None, :]
        return tl.load(values, mask=rows.valid[:, None], other=0.0)

    @triton.jit
    def _copy(source, target, SIZE: tl.constexpr):
        for first in tl.static_range(0, SIZE, 512):
            dims = first + tl.arange(0, 512)
            tl.store(target + dims, tl.load(source + dims, mask=dims < SIZE), mask=dims < SIZE)

    @triton.jit
    def _store_row(cache, row, latent, rope, LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr):
        _copy(latent, row.start, LATENT_DIM)
        _copy(rope, row.start + LATENT_DIM, ROPE_DIM)

    _device_code = DeviceCode(_load_values, None, _store_row)

PLAIN = PageFormat(name="plain", read=_read, write=_write, device_code=_device_code)
