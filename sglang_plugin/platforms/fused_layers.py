"""The two layers whose PyTorch paths cost most, on SGLang kernels that need no sgl_kernel."""

from typing import Any

import torch
from sglang.kernels.fused_op import BaseFusedOp
from sglang.srt.batch_invariant_ops import (
    fused_add_rms_norm_batch_invariant,
    rms_norm_batch_invariant,
)
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm

from sglang_plugin.flags import PLATFORM
from shared_ops.runtime.dispatch import HALF_DTYPES

_WIDEST_VECTOR = 16  # values that the activation kernel loads at once


def forward_norm(
    norm: Any,
    x: torch.Tensor,
    residual: torch.Tensor | None = None,
    post_residual_addition: torch.Tensor | None = None,
    quant_linear: Any = None,
) -> Any:
    unusual = (
        norm.cast_x_before_out_mul
        or norm.fp32_residual
        or norm.override_orig_dtype
        or norm.variance_size_override
    )
    if unusual or not x.numel():
        return norm.forward_native(x, residual, post_residual_addition)
    if residual is None:
        return rms_norm_batch_invariant(x, norm.weight, norm.variance_epsilon)
    return fused_add_rms_norm_batch_invariant(
        x, residual, norm.weight, norm.variance_epsilon, addend=post_residual_addition
    )


def forward_activation(activation: Any, x: torch.Tensor) -> torch.Tensor:
    is_aligned = x.is_contiguous() and x.shape[-1] % (2 * _WIDEST_VECTOR) == 0
    if x.dtype in HALF_DTYPES and is_aligned and x.numel():
        return activation.forward_cuda(x)
    return activation.forward_native(x)


def register_fused_layers() -> None:
    BaseFusedOp.register_oot_forward(RMSNorm, forward_norm, PLATFORM)
    BaseFusedOp.register_oot_forward(SiluAndMul, forward_activation, PLATFORM)
