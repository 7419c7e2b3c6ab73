"""SGLang's parameters and loaders for experts, in front of `routed_experts`."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

from shared_ops import routed_experts


class WeightOnlyExperts(FusedMoEMethodBase):
    """SwiGLU experts, kept as the checkpoint has them. `quant_config` is an Fp8Config, or None."""

    def __init__(self, quant_config: Any) -> None:
        self.quant_config = quant_config
        self.weight_format = "plain"
        if quant_config is not None:
            self.weight_format = "mxfp4" if quant_config.is_fp4_experts else "fp8_block"

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        require_swiglu(layer)
        if self.weight_format == "mxfp4":
            arguments["fp4_scale_dtype"] = torch.float8_e8m0fnu  # SGLang's float32 takes 4 bytes
        is_plain = self.weight_format == "plain"
        stock = UnquantizedFusedMoEMethod() if is_plain else Fp8MoEMethod(self.quant_config)
        stock.create_weights(layer, **arguments)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """Without a runner, SGLang passes plain top-k results, with this rank's expert ids."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """Compiles the kernels. Nothing is repacked, so the weights can be loaded again."""
        x = layer.w13_weight.new_zeros((1, layer.hidden_size), dtype=layer.params_dtype)
        weights = x.new_zeros((1, layer.top_k), dtype=torch.float32)
        sum_experts(layer, x, weights.int() - 1, weights, self.weight_format)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        return run_experts(layer, dispatch_output, self.weight_format)


def require_swiglu(layer: Any) -> None:
    config = layer.moe_runner_config
    is_swiglu = config.is_gated and config.activation == "silu" and config.gemm1_alpha is None
    if not is_swiglu or layer.with_bias or config.apply_router_weight_on_input or config.no_combine:
        raise NotImplementedError(
            f"twinhull: {layer.layer_name} is not a sum of plain or clamped SwiGLU experts"
        )


def run_experts(layer: Any, dispatch_output: Any, weight_format: str) -> Any:
    x, (weights, ids, _) = dispatch_output.hidden_states, dispatch_output.topk_output
    if scale := scale_left_to_experts(layer, x.device):
        weights = weights * scale
    return StandardCombineInput(sum_experts(layer, x, ids, weights, weight_format))


def scale_left_to_experts(layer: Any, device: torch.device) -> float | None:
    """On CUDA, SGLang's models leave `routed_scaling_factor` to the expert kernel."""
    is_ours = device.type == "cuda" and not layer.should_fuse_routed_scaling_factor_in_topk
    return layer.moe_runner_config.routed_scaling_factor if is_ours else None


def sum_experts(
    layer: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, weight_format: str
) -> torch.Tensor:
    return routed_experts(
        *(x, layer.w13_weight, layer.w2_weight, ids.int(), weights.float()),
        weight_format=weight_format,
        gate_up_scales=getattr(layer, "w13_weight_scale_inv", None),
        down_scales=getattr(layer, "w2_weight_scale_inv", None),
        limit=layer.moe_runner_config.swiglu_limit,
    )
