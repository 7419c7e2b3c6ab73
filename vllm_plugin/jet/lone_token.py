"""The decoder for a batch of one token, in four matrix-vector kernels a layer beside its mixer."""

from functools import partial
from typing import Any

import torch
from vllm import ir
from vllm.config import VllmConfig

from shared_ops.jet import project_token
from shared_ops.runtime.dispatch import kernel_refusal
from vllm_plugin.jet.layer import JetLayer

# vLLM leaves these two to the compiler, so outside it each would take a dozen launches.
_FUSED_FIRST = ["vllm_c", "native"]
_project = partial(project_token, constant_weights=True)


def has_plain_layers(config: VllmConfig) -> bool:
    """Whether our kernels run, and may read the weights without calling the layers' modules."""
    return not (
        kernel_refusal(config.device_config.device)
        or config.parallel_config.world_size > 1
        or config.quant_config
        or config.lora_config
        or config.offload_config.uva.cpu_offload_gb
    )


def decode(model: Any, positions: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """From the token's embedding to its normed last hidden state."""
    with (
        ir.ops.rotary_embedding.set_priority(_FUSED_FIRST),
        ir.ops.rms_norm.set_priority(_FUSED_FIRST),
    ):
        for layer in model.layers:
            mixed = _mix(layer.self_attn, positions, _project_inputs(layer, hidden))
            hidden = _finish_layer(layer, mixed, hidden)
        return model.norm(hidden)


def warm_up(model: Any) -> None:
    """Compile the projections, whether or not vLLM's own warm-up has a batch of one token."""
    hidden = torch.zeros_like(model.norm.weight)[None]
    for layer in model.layers:
        _project_inputs(layer, hidden)
        _finish_layer(layer, hidden.new_zeros(1, layer.self_attn.o_proj.input_size), hidden)


def _project_inputs(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    mixer, norm = layer.self_attn, layer.input_layernorm
    linear = mixer.in_proj if isinstance(mixer, JetLayer) else mixer.qkv_proj
    bias = None if linear.bias is None else linear.bias[None]
    return _project(
        hidden, linear.weight, norm_weight=norm.weight, eps=norm.variance_epsilon, addend=bias
    )


def _mix(mixer: Any, positions: torch.Tensor, projected: torch.Tensor) -> torch.Tensor:
    if isinstance(mixer, JetLayer):
        return mixer.mixed(projected)
    q, k, v = projected.split([mixer.q_size, mixer.kv_size, mixer.kv_size], -1)
    return mixer.attn(*mixer.rotary_emb.forward_cuda(positions, q, k), v)


def _finish_layer(layer: Any, mixed: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    norm, gate_up = layer.post_attention_layernorm, layer.mlp.gate_up_proj.weight
    hidden = _project(mixed, layer.self_attn.o_proj.weight, addend=hidden)
    inner = _project(
        hidden, gate_up, norm_weight=norm.weight, eps=norm.variance_epsilon, gated=True
    )
    return _project(inner, layer.mlp.down_proj.weight, addend=hidden)
