"""A whole cache format in one file, unlike any that ships.

A page holds its rows as 576 int8 each, then nine float32 scales for each row: one for every 64.
"""

import torch
import triton
import triton.language as tl

from shared_ops.formats.page import DeviceCode, PageFormat
from shared_ops.runtime.triton_helpers import round_to

WIDTH, GROUP, SCALES = tl.constexpr(576), tl.constexpr(64), tl.constexpr(9)


def _views(kv):
    page_size = kv.shape[1]
    codes, scales = kv.flatten(1).tensor_split([page_size * WIDTH.value], 1)
    groups = codes.unflatten(1, (page_size, SCALES.value, GROUP.value))
    return groups, scales.view(torch.float32).unflatten(1, (page_size, SCALES.value, 1))


def _read(kv, pages, rows):
    codes, scales = _views(kv)
    return (codes[pages, rows] * scales[pages, rows]).flatten(-2)


def _write(kv, pages, rows, values):
    codes, scales = _views(kv)
    groups = values.float().unflatten(1, (SCALES.value, GROUP.value))
    scales[pages, rows] = own = groups.abs().amax(-1, keepdim=True) / 64
    codes[pages, rows] = (groups / own + 0.5).floor().to(torch.int8)


@triton.jit
def _scale_address(cache, rows, FIRST: tl.constexpr):
    scales = (rows.page + cache.PAGE_SIZE * WIDTH).to(tl.pointer_type(tl.float32))
    return scales + rows.index * SCALES + FIRST // GROUP


@triton.jit
def _load_scales(cache, rows, FIRST: tl.constexpr):
    return tl.load(_scale_address(cache, rows, FIRST), rows.valid, 0.0)


@triton.jit
def _load_values(cache, rows, FIRST: tl.constexpr, SIZE: tl.constexpr, dtype: tl.constexpr):
    codes = (rows.page + rows.index * WIDTH)[:, None] + FIRST + tl.arange(0, SIZE)[None, :]
    values = tl.load(codes, rows.valid[:, None], 0).to(tl.float32)
    if FIRST >= 512:  # a kernel scales the latent values only
        values *= _load_scales(cache, rows, FIRST)[:, None]
    return round_to(values, dtype)


@triton.jit
def _store_row(cache, row, latent, rope, LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr):
    dims = tl.arange(0, GROUP)
    for first in tl.static_range(0, WIDTH, GROUP):
        values = tl.load(latent + first + dims if first < LATENT_DIM else rope + dims)
        values = values.to(tl.float32)
        scale = tl.max(tl.abs(values)) / 64
        tl.store(_scale_address(cache, row, first), scale)
        codes = tl.floor(tl.div_rn(values, scale) + 0.5).to(tl.int8)
        tl.store(row.page + row.index * WIDTH + first + dims, codes)


TOY_INT8 = PageFormat(
    name="toy_int8",
    read=_read,
    write=_write,
    device_code=DeviceCode(_load_values, _load_scales, _store_row),
    dtype=torch.int8,
    row_size=WIDTH.value + 4 * SCALES.value,
    widths=(WIDTH.value,),
    scale_group=GROUP.value,
    alignment=4,
    whole_rows=False,
)
