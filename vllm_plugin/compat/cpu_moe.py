"""Expert routing without a GPU. Applied by the CPU platform's worker only."""

import inspect
from collections.abc import Callable
from typing import Any

from vllm_plugin.compat.patch import Patch


def _route_in_pytorch(create_router: Callable[..., Any]) -> Callable[..., Any]:
    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

    accepted = inspect.signature(CPURouter).parameters

    def create(**options: Any) -> Any:
        if options.get("zero_expert_type") is not None:
            raise ValueError("twinhull's CPU platform does not support zero-computation experts")
        return CPURouter(**{name: value for name, value in options.items() if name in accepted})

    return create


def _route_by_sqrt_softplus(_: Callable[..., Any]) -> Callable[..., Any]:
    from shared_ops.dense.routing import hash_routing, sqrt_softplus_routing

    def route(
        router_logits: Any,
        top_k: int,
        renormalize: bool,
        e_score_correction_bias: Any,
        routed_scaling_factor: float,
        input_ids: Any,
        hash_indices_table: Any,
    ) -> Any:
        how: dict[str, Any] = {"renormalize": renormalize, "scale": routed_scaling_factor}
        if hash_indices_table is not None:
            return hash_routing(router_logits, input_ids, hash_indices_table, **how)
        return sqrt_softplus_routing(router_logits, top_k, e_score_correction_bias, **how)

    return route


PATCHES = [
    Patch(
        target="vllm.model_executor.layers.fused_moe.layer:create_fused_moe_router",
        parameters=(
            "top_k",
            "global_num_experts",
            "renormalize",
            "use_grouped_topk",
            "num_expert_group",
            "topk_group",
            "scoring_func",
            "num_fused_shared_experts",
            "shared_expert_weight",
            "has_shared_expert_gate",
            "routed_scaling_factor",
            "e_score_correction_bias",
            "custom_routing_function",
            "eplb_state",
            "zero_expert_type",
            "num_logical_experts",
            "hash_indices_table",
            "bias_vl",
            "image_sentinel_lo",
            "skip_padding",
        ),
        replace=_route_in_pytorch,
        reason="vLLM keeps its PyTorch router for its own CPU platform; the others call CUDA.",
        removable_when="A platform can choose its router.",
    ),
    Patch(
        target="vllm.model_executor.layers.fused_moe.router.cpu_router:_sqrtsoftplus_bias_topk",
        parameters=(
            "router_logits",
            "top_k",
            "renormalize",
            "e_score_correction_bias",
            "routed_scaling_factor",
            "input_ids",
            "hash_indices_table",
        ),
        replace=_route_by_sqrt_softplus,
        reason="vLLM routes DeepSeek V4 on a CPU with C++ kernels that the CUDA wheel lacks.",
        removable_when="vLLM's CPU router has this routing in PyTorch.",
    ),
]
