"""The latent cache as a kernel receives it. Importing this module imports Triton."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from shared_ops.formats.page import PageFormat
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.launch import unspecialized
from shared_ops.runtime.triton_helpers import round_to

_constant = cache(tl.constexpr)


@unspecialized("slot_count", "indices", "indices_stride", "topk", "lengths")
class KernelCache(NamedTuple):
    """One cache and the slots that each token names in it, as one kernel argument.

    Pass it on whole. Triton turns the constants of a tuple into tensors when it is assigned.
    """

    kv: Any
    slot_count: Any
    page_stride: Any
    row_stride: Any
    indices: Any  # [tokens, topk]
    indices_stride: Any
    topk: Any
    lengths: Any  # [tokens], or None
    format: Any  # its DeviceCode
    PAGE_SIZE: Any
    NATIVE_E4M3: Any


def kernel_cache(
    kv: torch.Tensor,
    page_format: PageFormat,
    indices: torch.Tensor,
    lengths: torch.Tensor | None = None,
) -> KernelCache:
    slot_count, page_size, page_stride, row_stride = page_format.paging(kv)
    indices = dense_rows(indices)
    return KernelCache(
        kv, slot_count, page_stride, row_stride,
        indices, indices.stride(0), indices.shape[-1],
        None if lengths is None else dense_rows(lengths),
        page_format.device_code, _constant(page_size), _constant(gpu_of(kv.device).converts_e4m3),
    )  # fmt: skip


class Rows(NamedTuple):
    """Where some slots lie. The compiler drops the fields that a format does not use."""

    start: Any  # the address of kv[page, index]
    page: Any  # that of kv[page]
    index: Any
    valid: Any


@triton.jit
def is_valid(cache, slots):
    return (slots >= 0) & (slots < cache.slot_count)


@triton.jit
def locate(cache, slots):
    valid = is_valid(cache, slots)
    slots = slots.to(tl.uint32)
    index = slots % cache.PAGE_SIZE
    page = (slots // cache.PAGE_SIZE).to(tl.int64) * cache.page_stride
    start = page
    if cache.PAGE_SIZE > 1:
        start += index.to(tl.int64) * cache.row_stride
    return Rows(cache.kv + start, cache.kv + page, index, valid)


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """A row's float32 values in the queries' dtype, and NaN for those beyond float16."""
    if dtype == tl.float16:
        # An infinity could give a logit of −inf, which would drop the row in silence.
        values = tl.where(tl.abs(values) > 65504.0, float("nan"), values)
    return round_to(values, dtype)


@triton.jit
def load_bfloat16(start, valid, WIDTH: tl.constexpr, dtype: tl.constexpr):
    """The WIDTH bfloat16 values at each byte address in `start`, or zeros where not `valid`."""
    addresses = start.to(tl.pointer_type(tl.bfloat16))[:, None] + tl.arange(0, WIDTH)[None, :]
    values = tl.load(addresses, mask=valid[:, None], other=0.0)
    if dtype != tl.bfloat16:
        values = narrow(values.to(tl.float32), dtype)
    return values


@triton.jit
def load_e4m3_pairs(start, valid, WIDTH: tl.constexpr):
    """The WIDTH bytes at each address in `start`, two to a uint16, or zeros where not `valid`."""
    addresses = start.to(tl.pointer_type(tl.uint16))[:, None] + tl.arange(0, WIDTH // 2)[None, :]
    return tl.load(addresses, mask=valid[:, None], other=0)
