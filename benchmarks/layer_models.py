"""A few sparse layers with random weights, at the widths that one of eight tensor ranks holds."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from testbed.cases import glm53, glm53_released
from testbed.cases import sparse_mla_weights as weights
from testbed.cases.sparse_mla import VOCAB_SIZE, folder_of
from testbed.cases.sparse_mla_released import RELEASES, released_config

GLM_53 = "GLM-5.3-Flash"
MODELS = (*RELEASES, GLM_53)

_RANKS = 8
_ATTENTION_GAIN = 16  # so that the answer depends on the keys that were selected
_FIRST_LAYER = 2  # from there on, one of GLM-5.2's layers in four has an indexer
_GLM_53_CLASSES = (
    "vllm.models.glm5next.common.model:Glm5NextForConditionalGeneration",
    "vllm_plugin.glm53.model:Glm53ForConditionalGeneration",
)


def model_config(release: str, layers: int, drafts: bool = False) -> dict[str, Any]:
    """With dense MLPs, but for the MTP layer's."""
    config = released_config(release)
    config |= {"vocab_size": VOCAB_SIZE, "eos_token_id": 1, "pad_token_id": None}
    config |= {"num_hidden_layers": layers, "first_k_dense_replace": layers, "n_routed_experts": 16}
    config["num_nextn_predict_layers"] = int(drafts)
    for width in ("num_attention_heads", "num_key_value_heads"):
        config[width] //= _RANKS
    for width in ("intermediate_size", "moe_intermediate_size"):
        config[width] //= _RANKS
    if "indexer_types" in config:
        config["indexer_types"] = config["indexer_types"][_FIRST_LAYER:][:layers]
        config["index_skip_topk_offset"] -= _FIRST_LAYER
        config["mlp_layer_types"] = ["dense"] * layers
    config["quantization_config"].pop("modules_to_not_convert", None)
    return config


def _glm_53_config(layers: int) -> dict[str, Any]:
    """Its caches need linear layers between the sparse ones."""
    text = glm53_released.TEXT_CONFIG | {
        "num_hidden_layers": 2 * layers,
        "layer_types": glm53_released.TEXT_CONFIG["layer_types"] * layers,
        "mlp_layer_types": ["dense"] * 2 * layers,
        "intermediate_size": 128,
        # vLLM's own model has no defaults for these.
        **dict.fromkeys(("mhc", "mla_use_nope", "indexer_rope_interleave"), True),
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "linear_attn_config": {"num_heads": 64 // _RANKS},
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 64 // _RANKS),
    }
    return glm53.whole_config(text)


def checkpoint(release: str, layers: int, drafts: bool) -> Path:
    """In block fp8, but for GLM-5.3-Flash, whose attention vLLM runs in bf16 anyway."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if release == GLM_53:
        config = _glm_53_config(layers)
        folder = glm53.folder_of(
            config, glm53.random_tensors(config, False, _ATTENTION_GAIN, device)
        )
    else:
        config = model_config(release, layers, drafts)
        folder = folder_of(config, weights.random_tensors(config, True, _ATTENTION_GAIN, device))
    torch.cuda.empty_cache()
    return folder


def set_up_engine(release: str) -> None:
    """Both GLM-5.3-Flash models then skip their mHC, linear attention and MLPs."""
    if release == GLM_53:
        for model in _GLM_53_CLASSES:
            resolve_name(model).forward = _sparse_attention_alone


def _sparse_attention_alone(
    model: Any,
    input_ids: torch.Tensor | None,
    positions: torch.Tensor,
    intermediate_tensors: None = None,
    inputs_embeds: torch.Tensor | None = None,
) -> torch.Tensor:
    text = model.language_model.model
    residual = text.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds.clone()
    x = torch.zeros_like(residual)
    for layer in text.layers[1::2]:
        x, residual = layer.input_layernorm(x, residual)
        x = layer.self_attn(hidden_states=x, positions=positions)
    return text.norm(x, residual)[0]
