"""The first half of the model's MLP as one kernel, for long batches on Hopper.

An engine's own layers write both projections to memory and read them back. They remain the faster
choice for short batches, and the only one on other devices.
"""

import math

import torch

from shared_ops.runtime.checks import check_tensor
from shared_ops.runtime.devices import gluon_refusal, gpu_of
from shared_ops.runtime.dispatch import HALF_DTYPES
from shared_ops.runtime.usage import note_usage

_TILE = 128  # tokens and columns
_LEAST_WAVES = 4  # below this, the idle part of the last wave costs more than fusing saves


def prepare_swiglu(weight: torch.Tensor) -> float:
    """Compile `fused_swiglu` for this weight. Returns the fewest tokens at which it pays.

    That is infinite where it cannot run.
    """
    if _refusal(weight):
        return math.inf
    inner, hidden = len(weight) // 2, weight.shape[1]
    _launch(weight.new_empty(1, hidden), weight, weight.new_empty(1, inner), token_tiles=0)
    tiles = _LEAST_WAVES * gpu_of(weight.device).multiprocessors
    return math.ceil(tiles / math.ceil(inner / _TILE)) * _TILE


def fused_swiglu(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`silu(x · gateᵀ) * (x · upᵀ)`, where `weight` holds the gate's rows and then the up rows."""
    check_tensor("weight", weight, ("2 · inner", "hidden"), HALF_DTYPES)
    check_tensor("x", x, ("tokens", weight.shape[1]), (weight.dtype,), weight.device)
    if reason := _refusal(weight):
        raise ValueError(f"fused_swiglu cannot run: {reason}")
    if not _is_aligned(x):
        x = x.clone(memory_format=torch.contiguous_format)
    out = x.new_empty(len(x), len(weight) // 2)
    if len(x):
        note_usage("fused_swiglu", "hopper")
        _launch(x, weight, out, math.ceil(len(x) / _TILE))
    return out


def _is_aligned(matrix: torch.Tensor) -> bool:
    row_stride, step = matrix.stride()
    return step == 1 and row_stride > 0 and not (row_stride % 8 or matrix.data_ptr() % 16)


def _refusal(weight: torch.Tensor) -> str | None:
    if weight.dtype not in HALF_DTYPES:
        return f"weight must have 16 bits, not {weight.dtype}"
    if not weight.numel() or len(weight) % 16 or weight.shape[1] % 8 or not _is_aligned(weight):
        return "weight's inner and hidden sizes must be multiples of 8, in 16-byte aligned rows"
    return gluon_refusal(weight.device)


def _launch(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, token_tiles: int) -> None:
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from shared_ops.jet.kernels import hopper_swiglu as kernel

    tokens, columns, depth = kernel.TOKENS.value, kernel.COLUMNS.value, kernel.DEPTH.value
    tiles = (x, [tokens, depth]), (weight, [columns, depth]), (out, [tokens, columns])
    descriptors = [TensorDescriptor.from_tensor(*tile, kernel.TILE_LAYOUT) for tile in tiles]
    with torch.cuda.device_of(x):
        kernel.hopper_swiglu[(gpu_of(x.device).multiprocessors,)](
            *descriptors, token_tiles, out.shape[1], x.shape[1], num_warps=4
        )
