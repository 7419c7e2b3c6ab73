"""Writing tokens into the latent cache, in either format."""

from functools import cache

import torch
import triton
import triton.language as tl

from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.e4m3 import encode_e4m3
from shared_ops.runtime.launch import Launcher
from shared_ops.runtime.triton_helpers import round_to
from shared_ops.sparse_mla import formats
from shared_ops.sparse_mla.kernels.common import (
    GROUP,
    GROUPS,
    ROPE,
    ROPE_OFFSET,
    SCALES_OFFSET,
    is_valid,
    row_offsets,
)

_SCALE_PER_AMAX = tl.constexpr(formats.SCALE_PER_AMAX)
_SMALLEST_AMAX = tl.constexpr(formats.SMALLEST_AMAX)


@triton.jit
def _copy(source, target, SIZE: tl.constexpr):
    for first in tl.static_range(0, SIZE, 512):
        dims = first + tl.arange(0, 512)
        tl.store(target + dims, tl.load(source + dims, mask=dims < SIZE), mask=dims < SIZE)


@triton.jit
def _quantize(latent, row, NATIVE_E4M3: tl.constexpr):
    dims = tl.arange(0, GROUPS)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(latent + dims).to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(values), 1), _SMALLEST_AMAX) * _SCALE_PER_AMAX
    # The maximum skips NaN, and readers look for it in the scale alone.
    scales += tl.sum(tl.where(values != values, values, 0.0), 1)
    tl.store(row + dims, encode_e4m3(tl.div_rn(values, scales[:, None]), NATIVE_E4M3))
    tl.store((row + SCALES_OFFSET).to(tl.pointer_type(tl.float32)) + tl.arange(0, GROUPS), scales)


@triton.jit(
    do_not_specialize=("slot_count", "slots_stride"), do_not_specialize_on_alignment=("slots",)
)
def mla_cache_write(
    latent, rope, kv, slots,
    slot_count, latent_stride, rope_stride, page_stride, row_stride, slots_stride,
    LATENT_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, FP8: tl.constexpr,
    PAGE_SIZE: tl.constexpr, NATIVE_E4M3: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slots_stride)
    if is_valid(slot, slot_count):
        row = kv + row_offsets(slot, page_stride, row_stride, PAGE_SIZE)
        if FP8:
            _quantize(latent + token * latent_stride, row, NATIVE_E4M3)
            dims = tl.arange(0, ROPE)
            values = tl.zeros([ROPE], tl.float32)
            if ROPE_DIM > 0:
                values = tl.load(rope + token * rope_stride + dims).to(tl.float32)
            target = (row + ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16))
            tl.store(target + dims, round_to(values, tl.bfloat16))
        else:
            _copy(latent + token * latent_stride, row, LATENT_DIM)
            if ROPE_DIM > 0:
                _copy(rope + token * rope_stride, row + LATENT_DIM, ROPE_DIM)


@cache
def _launcher(
    device: torch.device, latent_dim: int, rope_dim: int, kv_format: str, page_size: int
) -> Launcher:
    return Launcher(
        mla_cache_write,
        LATENT_DIM=latent_dim,
        ROPE_DIM=rope_dim,
        FP8=kv_format == formats.FP8_DS_MLA,
        PAGE_SIZE=page_size,
        NATIVE_E4M3=gpu_of(device).converts_e4m3,
        num_warps=2,
    )


def write_cache(
    latent: torch.Tensor,
    rope: torch.Tensor | None,
    kv: torch.Tensor,
    slots: torch.Tensor,
    kv_format: str,
) -> None:
    latent, rope_dim, rope_stride = dense_rows(latent), 0, 0
    if rope is not None:
        rope = dense_rows(rope)
        rope_dim, rope_stride = rope.shape[1], rope.stride(0)
    tokens, latent_dim = latent.shape
    slot_count, page_size, page_stride, row_stride = formats.paging(kv)
    _launcher(kv.device, latent_dim, rope_dim, kv_format, page_size)(
        (tokens,), latent, rope, kv, slots,
        slot_count, latent.stride(0), rope_stride, page_stride, row_stride, slots.stride(0),
    )  # fmt: skip
