"""The indexer's pages: all of a page's keys in e4m3, then a float32 power-of-two scale for each.

The cache is uint8 [pages, page_size, dim + 4], but `cache[page, i]` is not key i.
"""

import torch

from shared_ops.runtime.checks import check_tensor
from shared_ops.runtime.devices import triton_version

E4M3 = torch.float8_e4m3fn
SCALE_BYTES = 4
SMALLEST_PEAK = 1e-4  # a row is scaled as if its largest value were at least this


def check_cache(cache: torch.Tensor, dim: int | None, device: torch.device | None) -> None:
    width = "dim + 4" if dim is None else dim + SCALE_BYTES
    check_tensor("cache", cache, ("pages", "page_size", width), (torch.uint8,), device)
    _, page_size, row_bytes = cache.shape
    if page_size < 1 or row_bytes <= SCALE_BYTES or row_bytes % SCALE_BYTES:
        raise ValueError(
            "cache must have pages of at least one key, whose size is a multiple of 4; "
            f"got shape {list(cache.shape)}"
        )
    page_stride, row_stride, byte_stride = cache.stride()
    if byte_stride != 1 or (page_size > 1 and row_stride != row_bytes):
        raise ValueError(f"cache must have contiguous pages; got strides {cache.stride()}")
    offset = 0 if torch.compiler.is_compiling() else cache.storage_offset()  # untraceable
    if page_stride % SCALE_BYTES or offset % SCALE_BYTES:
        raise ValueError(
            "each page of cache must start at a multiple of 4 bytes; "
            f"got offset {offset} and strides {cache.stride()}"
        )


def index_cache_views(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the keys, e4m3 [pages, page_size, dim], and their scales, fp32 [pages, page_size].

    `cache` is uint8 [pages, page_size, dim + 4]. A page holds all its keys, then all its scales,
    so `cache[page, i]` is not key i: move single keys through these views.
    """
    check_cache(cache, None, None)
    page_size, dim = cache.shape[1], cache.shape[2] - SCALE_BYTES
    keys, scales = cache.flatten(1).split([page_size * dim, page_size * SCALE_BYTES], dim=1)
    return keys.view(E4M3).unflatten(1, (page_size, dim)), scales.view(torch.float32)


if triton_version():
    import triton
    import triton.language as tl

    @triton.jit
    def locate_keys(page, index, PAGE: tl.constexpr, DIM: tl.constexpr):
        """The addresses of key `index` and of its scale, from that of their page."""
        return page + index * DIM, (page + PAGE * DIM).to(tl.pointer_type(tl.float32)) + index
