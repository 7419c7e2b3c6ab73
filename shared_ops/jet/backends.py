"""The Jet operators' backends."""

from typing import Any

import torch

from shared_ops.runtime.dispatch import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    Backend,
    Operator,
    hopper_backend,
    reference_backend,
    triton_backend,
)

# A program holds whole rows of the state, and whole windows, in its registers.
MAX_TRITON_KEY_DIM = 512
MAX_TRITON_CONV_SIZE = 16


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


def _hopper(name: str) -> Backend:
    return hopper_backend(f"shared_ops.jet.launch:hopper_{name}", HALF_DTYPES, _unsuited_to_hopper)


def _operator(name: str, *fastest: Backend) -> Operator:
    return Operator(
        name,
        *fastest,
        triton_backend(f"shared_ops.jet.launch:{name}", FLOAT_DTYPES, _too_large),
        reference_backend(f"shared_ops.jet.reference:{name}"),
    )


GATED_DELTA_RULE = _operator("gated_delta_rule", _hopper("gated_delta_rule"))
DYNAMIC_CONV = _operator("dynamic_conv", _hopper("dynamic_conv"))
GATED_RMS_NORM = _operator("gated_rms_norm")
JET_CORE = _operator("jet_core", _hopper("jet_core"))
