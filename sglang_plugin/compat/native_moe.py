"""Unquantised experts on the twinhull platform, from SGLang's two PyTorch implementations.

On CUDA the models leave `routed_scaling_factor` to the expert kernel, and the PyTorch path drops
it: log-probabilities move by 0.2 while greedy tokens stay the same. That path also reads token
counts on the host, which a CUDA graph cannot record, ignores `swiglu_limit`, and cannot skip
another rank's experts. Remove when it does none of these.
"""

from typing import Any

import torch

from sglang_plugin.flags import PLATFORM


def forward_experts(method: Any, layer: Any, dispatch_output: Any) -> Any:
    from sglang.srt.layers.moe.fused_moe_native import fused_moe_forward_native

    from sglang_plugin.experts.methods import require_swiglu, run_experts, scale_left_to_experts

    config, device = method.moe_runner_config, dispatch_output.hidden_states.device
    if method.w13_swiglu_interleaved:
        raise NotImplementedError(
            "twinhull: the platform's experts would misread the weights of "
            "SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED"
        )
    if config.swiglu_limit is not None or layer.moe_ep_size > 1:
        require_swiglu(layer)
        return run_experts(layer, dispatch_output, "plain")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        if config.gemm1_alpha is not None or hasattr(layer, "w13_weight_bias"):
            raise NotImplementedError(
                "twinhull: these experts cannot be captured on the twinhull platform; "
                "pass --cuda-graph-backend-decode disabled"
            )
        output = fused_moe_forward_native(layer, dispatch_output)
    else:
        output = method.forward_native(layer, dispatch_output)
    if scale := scale_left_to_experts(layer, device):
        output.hidden_states.mul_(scale)
    return output


def register_experts() -> None:
    from sglang.kernels.fused_op import BaseFusedOp
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    BaseFusedOp.register_oot_forward(UnquantizedFusedMoEMethod, forward_experts, PLATFORM)
