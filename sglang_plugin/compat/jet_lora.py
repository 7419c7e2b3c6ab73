"""Fitting a PEFT adapter to Jet-Nemotron's stacked layers. Only its workers install these."""

from collections.abc import Callable
from typing import Any

from sglang_plugin.compat.hooks import around
from sglang_plugin.compat.lora import refuse_what_is_unread

_ONLY_IN_JET_LAYERS = {"g_proj", "a_proj", "b_proj", "w1"}


@around("lora.lora_config:get_normalized_target_modules", "target_modules")
def target_jet_layers(normalize: Callable[..., set[str]], target_modules: Any) -> set[str]:
    """SGLang maps an adapter's modules to a model's by a fixed table.

    Remove when a model can extend it.
    """
    targets = normalize(target_modules)
    if targets & {"qkv_proj", *_ONLY_IN_JET_LAYERS}:
        return targets - _ONLY_IN_JET_LAYERS | {"in_proj"}
    return targets


@around("lora.lora:LoRAAdapter._normalize_weights", "self")
def stack_like_the_model(normalize: Callable[[Any], None], adapter: Any) -> None:
    """SGLang stacks factors by their names alone, and skips those that it cannot place.

    Remove when a model can stack them itself.
    """
    from sglang.srt.runtime_context import get_parallel

    from shared_ops.models.jet.adapters import stack_factors

    refuse_what_is_unread(adapter, "Jet-Nemotron")
    for layer in adapter.layers:
        layer.weights = stack_factors(
            adapter.base_hf_config, layer.weights, adapter.config.r, get_parallel().tp_size
        )


HOOKS = (target_jet_layers, stack_like_the_model)
