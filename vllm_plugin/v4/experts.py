"""DeepSeek V4's experts: vLLM's own layers, which have kernels for every weight format."""

from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SiluAndMulWithClamp
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from shared_ops.models.v4.parameters import parameter


class _SharedExpert(nn.Module):
    def __init__(self, model: Any, prefix: str, quant_config: Any) -> None:
        super().__init__()
        hidden, inner = model.hidden_size, model.moe_intermediate_size
        options = {"bias": False, "quant_config": quant_config, "return_bias": False}
        self.gate_up_proj = MergedColumnParallelLinear(
            hidden, [inner, inner], prefix=f"{prefix}.gate_up_proj", **options
        )
        self.act_fn = SiluAndMulWithClamp(model.swiglu_limit)
        self.down_proj = RowParallelLinear(
            inner, hidden, reduce_results=False, prefix=f"{prefix}.down_proj", **options
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.act_fn(self.gate_up_proj(x)))


class Experts(nn.Module):
    """`quant_config` is the shared expert's. The routed ones take the engine's."""

    def __init__(self, config: VllmConfig, prefix: str, is_hashed: bool, quant_config: Any) -> None:
        super().__init__()
        model = config.model_config.hf_config
        count, chosen = model.n_routed_experts, model.num_experts_per_tok
        self.gate = GateLinear(
            model.hidden_size, count, out_dtype=torch.float32, prefix=f"{prefix}.gate"
        )
        table = bias = None
        if is_hashed:
            table = parameter(model.vocab_size, chosen, dtype=torch.int32)
            table.random_(count)  # `--load-format dummy` leaves it as it is
        else:
            bias = parameter(count, dtype=torch.float32)
        self.gate.tid2eid, self.gate.e_score_correction_bias = table, bias
        self.shared_experts = _SharedExpert(model, f"{prefix}.shared_experts", quant_config)
        self.experts = FusedMoEFactory(
            num_experts=count,
            top_k=chosen,
            hidden_size=model.hidden_size,
            intermediate_size=model.moe_intermediate_size,
            swiglu_limit=model.swiglu_limit,
            gate=self.gate,
            shared_experts=self.shared_experts,
            scoring_func=model.scoring_func,
            e_score_correction_bias=bias,
            hash_indices_table=table,
            renormalize=True,
            routed_scaling_factor=model.routed_scaling_factor,
            router_logits_dtype=torch.float32,
            quant_config=config.quant_config,
            ckpt_names=("w1", "w2", "w3"),
            prefix=f"{prefix}.experts",
        )

    def forward(self, x: torch.Tensor, input_ids: torch.Tensor) -> torch.Tensor:
        # A layer that holds its gate takes the gate's input in place of logits.
        return self.experts(hidden_states=x, router_logits=x, input_ids=input_ids)
