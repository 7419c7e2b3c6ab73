"""The sparse MLA operators' backends, and what each refuses."""

from typing import Any

import torch

from shared_ops.runtime.dispatch import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    Operator,
    hopper_backend,
    reference_backend,
    triton_backend,
)
from shared_ops.sparse_mla.formats import FP8_DS_MLA, LATENT_DIM, PLAIN, ROPE_DIM

_PACKAGE = "shared_ops.sparse_mla"


def _portable_refusal(
    device: torch.device,
    dtype: torch.dtype,
    width: int = LATENT_DIM,
    d_v: int = LATENT_DIM,
    kv_format: str = PLAIN,
    alignment: int = 16,
) -> str | None:
    if width not in (LATENT_DIM, LATENT_DIM + ROPE_DIM):
        return f"q must be 512 or 576 wide, not {width}"
    if d_v > LATENT_DIM:
        return f"d_v must be at most {LATENT_DIM}, not {d_v}"
    return _misaligned_scales(device, dtype, kv_format, alignment)


def _hopper_refusal(
    device: torch.device,
    dtype: torch.dtype,
    kv_format: str = PLAIN,
    alignment: int = 16,
    **traits: Any,
) -> str | None:
    if kv_format == FP8_DS_MLA and dtype != torch.bfloat16:
        return f"with {FP8_DS_MLA}, q must be bfloat16"
    if alignment < 16:
        return "kv's address and strides must be multiples of 16"
    return _portable_refusal(device, dtype, kv_format=kv_format, **traits)


def _misaligned_scales(
    device: torch.device,
    dtype: torch.dtype,
    kv_format: str = PLAIN,
    alignment: int = 16,
    **traits: Any,
) -> str | None:
    if kv_format == FP8_DS_MLA and alignment < 4:
        return f"the rows of an {FP8_DS_MLA} kv must start at multiples of 4 bytes"
    return None


SPARSE_MLA_ATTENTION = Operator(
    "sparse_mla_attention",
    hopper_backend(f"{_PACKAGE}.hopper:attention", HALF_DTYPES, _hopper_refusal),
    triton_backend(f"{_PACKAGE}.launch:portable_attention", HALF_DTYPES, _portable_refusal),
    reference_backend(f"{_PACKAGE}.reference:attention"),
)
WRITE_MLA_CACHE = Operator(
    "write_mla_cache",
    triton_backend(f"{_PACKAGE}.kernels.cache_write:write_cache", FLOAT_DTYPES, _misaligned_scales),
    reference_backend(f"{_PACKAGE}.reference:write_cache"),
)
POSITIONS_TO_SLOTS = Operator(
    "positions_to_slots",
    triton_backend(f"{_PACKAGE}.kernels.slots:positions_to_slots"),
    reference_backend(f"{_PACKAGE}.reference:positions_to_slots"),
)
