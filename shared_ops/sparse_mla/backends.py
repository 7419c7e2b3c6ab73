"""The sparse MLA operators' backends, and what each refuses."""

from functools import partial
from typing import Any

import torch

from shared_ops.formats import FP8_DS_MLA, FP8_DS_MLA_POW2, FP8_DSV4, FP8_NOPE, PLAIN
from shared_ops.formats.page import LATENT_DIM, ROPE_DIM, PageFormat
from shared_ops.runtime.dispatch import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    Operator,
    ampere_backend,
    hopper_backend,
    reference_backend,
    triton_backend,
)

_PACKAGE = "shared_ops.sparse_mla"
# The formats that each Gluon backend reads, and the dtypes of q that each allows.
_AMPERE_FORMATS = {
    PLAIN: HALF_DTYPES,
    **dict.fromkeys((FP8_DS_MLA, FP8_DS_MLA_POW2, FP8_NOPE), (torch.bfloat16,)),
}
_HOPPER_FORMATS = _AMPERE_FORMATS | {FP8_DSV4: (torch.bfloat16,)}
_SMALLEST_TILE = 16  # of a product


def format_refusal(
    device: torch.device, dtype: torch.dtype, kv_format: PageFormat = PLAIN, alignment: int = 16
) -> str | None:
    if kv_format.device_code is None:
        return f"it does not know kv_format {kv_format.name!r}"
    if alignment < kv_format.alignment:
        return f"{kv_format.name} rows must start at multiples of {kv_format.alignment} bytes"
    return None


def _portable_refusal(
    device: torch.device,
    dtype: torch.dtype,
    width: int = LATENT_DIM,
    d_v: int = LATENT_DIM,
    kv_format: PageFormat = PLAIN,
    alignment: int = 16,
) -> str | None:
    if width not in (LATENT_DIM, LATENT_DIM + ROPE_DIM):
        return f"q must be 512 or 576 wide, not {width}"
    if d_v > LATENT_DIM:
        return f"d_v must be at most {LATENT_DIM}, not {d_v}"
    if (kv_format.scale_group or 0) % _SMALLEST_TILE:
        return f"the scale groups of {kv_format.name} are not multiples of {_SMALLEST_TILE} values"
    return format_refusal(device, dtype, kv_format, alignment)


def _gluon_refusal(
    formats: dict[PageFormat, tuple[torch.dtype, ...]],
    device: torch.device,
    dtype: torch.dtype,
    kv_format: PageFormat = PLAIN,
    alignment: int = 16,
    **traits: Any,
) -> str | None:
    if kv_format not in formats:
        return f"it does not know kv_format {kv_format.name!r}"
    if dtype not in (dtypes := formats[kv_format]):
        return f"with {kv_format.name}, q must be {' or '.join(map(str, dtypes))}"
    if alignment < 16:
        return "kv's address and strides must be multiples of 16"
    return _portable_refusal(device, dtype, kv_format=kv_format, **traits)


SPARSE_MLA_ATTENTION = Operator(
    "sparse_mla_attention",
    hopper_backend(
        f"{_PACKAGE}.hopper:attention", HALF_DTYPES, partial(_gluon_refusal, _HOPPER_FORMATS)
    ),
    ampere_backend(
        f"{_PACKAGE}.ampere:attention", HALF_DTYPES, partial(_gluon_refusal, _AMPERE_FORMATS)
    ),
    triton_backend(f"{_PACKAGE}.portable:attention", HALF_DTYPES, _portable_refusal),
    reference_backend(f"{_PACKAGE}.reference:attention"),
)
WRITE_MLA_CACHE = Operator(
    "write_mla_cache",
    triton_backend(f"{_PACKAGE}.portable:write_cache", FLOAT_DTYPES, format_refusal),
    reference_backend(f"{_PACKAGE}.reference:write_cache"),
)
READ_MLA_CACHE = Operator(
    "read_mla_cache",
    triton_backend(f"{_PACKAGE}.portable:read_cache", FLOAT_DTYPES, _portable_refusal),
    reference_backend(f"{_PACKAGE}.reference:read_cache"),
)
POSITIONS_TO_SLOTS = Operator(
    "positions_to_slots",
    triton_backend(f"{_PACKAGE}.portable:positions_to_slots"),
    reference_backend(f"{_PACKAGE}.reference:positions_to_slots"),
)
