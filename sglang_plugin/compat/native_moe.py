"""Unquantised experts on the twinhull platform, from SGLang's two PyTorch implementations.

On CUDA the models leave `routed_scaling_factor` to the expert kernel, and the PyTorch path drops
it: log-probabilities move by 0.2 while greedy tokens stay the same. That path also reads token
counts on the host, which a CUDA graph cannot record. Remove when it does neither.
"""

from typing import Any

import torch

from sglang_plugin.flags import PLATFORM


def forward_experts(method: Any, layer: Any, dispatch_output: Any) -> Any:
    from sglang.srt.layers.moe.fused_moe_native import fused_moe_forward_native

    config = method.moe_runner_config
    on_cuda = dispatch_output.hidden_states.device.type == "cuda"
    if config.swiglu_limit is not None or method.w13_swiglu_interleaved:
        raise NotImplementedError(
            "twinhull: the platform's experts would ignore swiglu_limit, "
            "and misread the weights of SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED"
        )
    if on_cuda and torch.cuda.is_current_stream_capturing():
        if config.gemm1_alpha is not None or hasattr(layer, "w13_weight_bias"):
            raise NotImplementedError(
                "twinhull: these experts cannot be captured on the twinhull platform; "
                "pass --cuda-graph-backend-decode disabled"
            )
        output = fused_moe_forward_native(layer, dispatch_output)
    else:
        output = method.forward_native(layer, dispatch_output)
    scale_is_ours = on_cuda and not layer.should_fuse_routed_scaling_factor_in_topk
    if scale_is_ours and config.routed_scaling_factor:
        output.hidden_states.mul_(config.routed_scaling_factor)
    return output


def register_experts() -> None:
    from sglang.kernels.fused_op import BaseFusedOp
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    BaseFusedOp.register_oot_forward(UnquantizedFusedMoEMethod, forward_experts, PLATFORM)
