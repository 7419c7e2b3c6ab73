"""Mixture-of-experts layers on the CPU platform."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from shared_ops.dense.experts import swiglu_experts


class ReferenceMoEMethod(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        """vLLM routes the tokens; this class only runs the experts."""
        return False

    def process_weights_after_loading(self, layer: Any) -> None:
        features = {
            f"the {layer.activation.value} activation": layer.activation != MoEActivation.SILU,
            "biases": self.moe.has_bias,
            "router weights on their input": layer.apply_router_weight_on_input,
        }
        if found := [feature for feature, present in features.items() if present]:
            raise ValueError(
                f"twinhull's CPU platform does not support experts with {', '.join(found)}"
            )
        super().process_weights_after_loading(layer)

    def forward_native(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids]
        weights, limit = (layer.w13_weight, layer.w2_weight), layer.swiglu_limit
        return swiglu_experts(x, *weights, topk_ids, topk_weights, limit=limit)
