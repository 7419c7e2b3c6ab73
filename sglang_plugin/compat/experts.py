"""Running fp8 checkpoints on devices that have no fp8 arithmetic.

Applied only in workers that serve such a checkpoint on such a device, on our attention backend.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from sglang_plugin.compat.hooks import around

_FP8 = "layers.quantization.fp8"


@around(f"{_FP8}:Fp8Config.get_quant_method", "self", "layer", "prefix")
def use_our_experts(choose: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    """SGLang's fp8 experts need sm89 and its MXFP4 ones sm90, which it finds out after loading.

    Remove when they turn to Marlin there, as its dense layers do.
    """
    from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod

    from sglang_plugin.experts.methods import WeightOnlyExperts

    method = choose(config, layer, prefix)
    return WeightOnlyExperts(config) if isinstance(method, Fp8MoEMethod) else method


@around(f"{_FP8}:Fp8LinearMethod.apply", "self", "layer", "x", "bias")
def widen_for_each_product(
    kernel: Callable[..., Any], method: Any, layer: Any, x: torch.Tensor, bias: Any = None
) -> torch.Tensor:
    """Every block-fp8 product of SGLang's needs a GPU or its AMX build.

    Remove when one has a PyTorch path.
    """
    return F.linear(
        x, _widened(layer.weight, layer.weight_scale_inv, method.weight_block_size), bias
    )


@around(f"{_FP8}:Fp8Config.get_supported_act_dtypes")
def allow_float32(supported: Callable[..., list], cls: type) -> list[torch.dtype]:
    """The list is that of SGLang's kernels, and none of them runs on the CPU.

    Remove when it asks the layers' methods.
    """
    return [*supported(cls), torch.float32]


@around(f"{_FP8}_utils:block_quant_to_tensor_quant", "x_q_block", "x_s", "block_size")
def absorb_without_rounding(requantize: Callable[..., Any], *matrix: Any) -> tuple[Any, None]:
    """Off CUDA, SGLang rounds MLA's absorbed matrices to fp8 again, for a bf16-only product.

    Remove when it dequantises them there too.
    """
    return _widened(*matrix), None


def _widened(values: torch.Tensor, scales: torch.Tensor, block: list[int]) -> torch.Tensor:
    from sglang.srt.layers.quantization.fp8_utils import block_quant_dequant
    from sglang.srt.runtime_context import process_model_config

    return block_quant_dequant(values, scales, block, process_model_config().dtype)


HOOKS = (use_our_experts,)
CPU_HOOKS = (widen_for_each_product, allow_float32, absorb_without_rounding)
