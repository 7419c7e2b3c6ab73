"""DeepSeek V4's mixture of experts, on SGLang's sharded parameters."""

from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from torch import nn

from sglang_plugin.experts.methods import WeightOnlyExperts
from shared_ops.dense.experts import swiglu
from shared_ops.dense.routing import hash_routing, sqrt_softplus_routing
from shared_ops.models.v4.config import is_hashed
from shared_ops.models.v4.parameters import parameter


class Gate(nn.Module):
    def __init__(self, config: Any, layer_id: int) -> None:
        super().__init__()
        count, self.topk = config.n_routed_experts, config.num_experts_per_tok
        self.scale, self.is_hashed = config.routed_scaling_factor, is_hashed(config, layer_id)
        self.weight = parameter(count, config.hidden_size, dtype=torch.float32)
        if self.is_hashed:
            self.tid2eid = parameter(config.vocab_size, self.topk, dtype=torch.int32)
        else:
            self.e_score_correction_bias = parameter(count, dtype=torch.float32)

    def forward(self, x: torch.Tensor, input_ids: torch.Tensor) -> StandardTopKOutput:
        logits = F.linear(x.float(), self.weight)
        if self.is_hashed:
            weights, ids = hash_routing(logits, input_ids, self.tid2eid, scale=self.scale)
        else:
            bias = self.e_score_correction_bias
            weights, ids = sqrt_softplus_routing(logits, self.topk, bias, scale=self.scale)
        return StandardTopKOutput(weights, ids.int(), logits)


class SharedExpert(nn.Module):
    """Gives this rank's share of the sum."""

    def __init__(self, config: Any, quant_config: Any, prefix: str) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        common = {"bias": False, "quant_config": quant_config}
        self.limit = config.swiglu_limit
        self.gate_up_proj = MergedColumnParallelLinear(
            hidden, [inner, inner], prefix=f"{prefix}.gate_up_proj", **common
        )
        self.down_proj = RowParallelLinear(
            inner, hidden, reduce_results=False, prefix=f"{prefix}.down_proj", **common
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(swiglu(self.gate_up_proj(x)[0], self.limit))[0]


class Experts(nn.Module):
    def __init__(self, config: Any, layer_id: int, quant_config: Any, prefix: str) -> None:
        super().__init__()
        self.gate = Gate(config, layer_id)
        self.shared_experts = SharedExpert(config, quant_config, f"{prefix}.shared_experts")
        self.experts = FusedMoE(
            *(config.n_routed_experts, config.hidden_size, config.moe_intermediate_size, layer_id),
            top_k=config.num_experts_per_tok,
            swiglu_limit=config.swiglu_limit,
            quant_config=quant_config,
            quant_method=WeightOnlyExperts(quant_config),
            uses_expert_location=False,
            prefix=f"{prefix}.experts",
        )

    def forward(self, x: torch.Tensor, input_ids: torch.Tensor) -> torch.Tensor:
        routed = self.experts(x, self.gate(x, input_ids))
        return tensor_model_parallel_all_reduce(routed.add_(self.shared_experts(x)))


def load_expert(layer: FusedMoE, number: int, matrix: str, part: str, tensor: torch.Tensor) -> None:
    """`matrix` is "w1", "w2" or "w3", and `part` is "weight" or "scale"."""
    name = ("w2" if matrix == "w2" else "w13") + "_weight" + "_scale_inv" * (part == "scale")
    target = getattr(layer, name)
    if tensor.dtype == torch.uint8:  # MXFP4's bytes, which a copy would take for numbers
        tensor = tensor.view(target.dtype)
    target.weight_loader(target, tensor, name, shard_id=matrix, expert_id=number)
