"""What a format of the latent cache must say about its pages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shared_ops.runtime.checks import check_dense_rows, check_tensor

LATENT_DIM = 512
ROPE_DIM = 64


class DeviceCode(NamedTuple):
    """A format's `triton.jit` functions. `cache` and `rows` are those of `addressing.py`."""

    # (cache, rows, FIRST, WIDTH, dtype) -> [rows, WIDTH] of the values from FIRST on, without
    # the scale that `load_scales` gives; zeros for a row that is not valid. Latent e4m3 values
    # need scales, and come undecoded, as uint16 [rows, WIDTH / 2] from `load_e4m3_pairs`.
    load_values: Any
    # (cache, rows, FIRST) -> float32 [rows], the scale of latent value FIRST. None where
    # `load_values` gives the values whole.
    load_scales: Any
    # (cache, row, latent, rope, LATENT_DIM, ROPE_DIM), from pointers to one token's values.
    store_row: Any


class Paging(NamedTuple):
    slot_count: int
    page_size: int
    page_stride: int
    row_stride: int


@dataclass(frozen=True, eq=False, kw_only=True)
class PageFormat:
    """The layout of a cache `kv`, shaped [pages, page_size, row_size]."""

    name: str
    # (kv, pages, rows) -> float32 [..., width]: row `rows[i]` of page `pages[i]`.
    read: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
    # (kv, pages, rows, values), with values [tokens, width].
    write: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]
    device_code: DeviceCode | None = None  # without it, only `reference` takes the format
    dtype: torch.dtype | None = None  # None: the model's
    row_size: int | None = None  # None: one element for each value
    widths: tuple[int, ...] | None = None  # the values a row may hold, latent and rope; None: any
    scale_group: int | None = None  # the latent values that share a scale
    alignment: int = 1  # in elements: what the device code needs of the address and strides
    # False where a page keeps part of a row elsewhere, so that kv[page, i] is not row i.
    whole_rows: bool = True

    def row_bytes(self, width: int, model_dtype: torch.dtype) -> int:
        return (self.row_size or width) * (self.dtype or model_dtype).itemsize

    def check(self, kv: torch.Tensor, width: int, like: torch.Tensor, name: str = "kv") -> None:
        """`kv` must hold rows of `width` values in this format, for tensors such as `like`."""
        shape = ("pages", "page_size", self.row_size or width)
        hint = f" (kv_format is {self.name!r})"
        check_tensor(name, kv, shape, (self.dtype or like.dtype,), like.device, hint)
        if self.widths and width not in self.widths:
            widths = " or ".join(map(str, self.widths))
            raise ValueError(f"kv_format {self.name!r} holds {widths} values a row, not {width}")
        check_dense_rows(name, kv)
        if not self.whole_rows and kv.shape[1] > 1 and kv.stride(1) != kv.shape[2]:
            raise ValueError(f"{name} must have contiguous pages{hint}; got strides {kv.stride()}")

    def paging(self, kv: torch.Tensor) -> Paging:
        """Evenly spaced whole rows count as pages of one, which spares a kernel the division."""
        pages, page_size, _ = kv.shape
        page_stride, row_stride, _ = kv.stride()
        if page_size <= 1:
            return Paging(pages * page_size, 1, page_stride, 0)
        if self.whole_rows and (pages == 1 or page_stride == page_size * row_stride):
            return Paging(pages * page_size, 1, row_stride, 0)
        return Paging(pages * page_size, page_size, page_stride, row_stride)

    def alignment_of(self, kv: torch.Tensor) -> int:
        """The largest power of two, up to 16, that divides the address and strides of `kv`."""
        paging = self.paging(kv)
        row_stride = paging.row_stride if self.whole_rows else 0  # no address is made from it
        bits = kv.data_ptr() | paging.page_stride | row_stride | 16
        return bits & -bits
