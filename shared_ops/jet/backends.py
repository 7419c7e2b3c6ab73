"""The Jet operators' backends, and their reasons to refuse a call."""

from typing import Any

import torch

from shared_ops.runtime.dispatch import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    Backend,
    Operator,
    Refusal,
    hopper_backend,
    reference_backend,
    triton_backend,
)

# A program holds whole rows of the state, windows, or rows of a weight in its registers.
MAX_TRITON_KEY_DIM = 512
MAX_TRITON_CONV_SIZE = 16
MAX_TRITON_INPUTS = 32_768


def _too_large(
    device: torch.device, dtype: torch.dtype, key_dim: int = 0, conv_size: int = 0, **traits: Any
) -> str | None:
    if key_dim > MAX_TRITON_KEY_DIM:
        return f"it takes keys of up to {MAX_TRITON_KEY_DIM} values, not {key_dim}"
    if conv_size > MAX_TRITON_CONV_SIZE:
        return f"it takes up to {MAX_TRITON_CONV_SIZE} taps, not {conv_size}"
    return None


def _unsuited_to_hopper(
    device: torch.device, dtype: torch.dtype, key_dim: int = 96, value_dim: int = 256, **traits: Any
) -> str | None:
    if not 64 <= key_dim <= 128 or value_dim % 64:
        return f"it takes K from 64 to 128 and V in multiples of 64, not {key_dim} and {value_dim}"
    return _too_large(device, dtype, **traits)


def _too_wide(device: torch.device, dtype: torch.dtype, inputs: int = 0, **_: bool) -> str | None:
    if inputs > MAX_TRITON_INPUTS:
        return f"it takes up to {MAX_TRITON_INPUTS} inputs, not {inputs}"
    return None


def _cannot_read_early(
    device: torch.device, dtype: torch.dtype, inputs: int = 0, constant_weights: bool = True
) -> str | None:
    if not constant_weights:
        return "it reads the weights while earlier kernels run, which needs constant_weights"
    return _too_wide(device, dtype, inputs)


def has_aligned_rows(matrix: torch.Tensor) -> bool:
    """Whether TMA can address this 16-bit matrix."""
    row_stride, step = matrix.stride()
    return step == 1 and row_stride > 0 and not (row_stride % 8 or matrix.data_ptr() % 16)


def swiglu_traits(weight: torch.Tensor) -> dict[str, bool]:
    rows, hidden = weight.shape
    return {"aligned": not (rows % 16 or hidden % 8) and has_aligned_rows(weight)}


def _unaligned(device: torch.device, dtype: torch.dtype, aligned: bool = True) -> str | None:
    if not aligned:
        return "weight's inner and hidden sizes must be multiples of 8, in 16-byte aligned rows"
    return None


def _hopper(name: str, refusal: Refusal = _unsuited_to_hopper) -> Backend:
    return hopper_backend(f"shared_ops.jet.hopper:{name}", HALF_DTYPES, refusal)


def _operator(name: str, *fastest: Backend, refusal: Refusal = _too_large) -> Operator:
    return Operator(
        name,
        *fastest,
        triton_backend(f"shared_ops.jet.portable:{name}", FLOAT_DTYPES, refusal),
        reference_backend(f"shared_ops.jet.reference:{name}"),
    )


GATED_DELTA_RULE = _operator("gated_delta_rule", _hopper("gated_delta_rule"))
DYNAMIC_CONV = _operator("dynamic_conv", _hopper("dynamic_conv"))
GATED_RMS_NORM = _operator("gated_rms_norm")
JET_CORE = _operator("jet_core", _hopper("jet_core"))
PROJECT_TOKEN = _operator(
    "project_token", _hopper("project_token", _cannot_read_early), refusal=_too_wide
)
# No portable kernel: on other GPUs, `prepare_swiglu` leaves the MLP to the engine's own layers.
FUSED_SWIGLU = Operator(
    "fused_swiglu",
    _hopper("fused_swiglu", _unaligned),
    reference_backend("shared_ops.jet.reference:fused_swiglu"),
)
