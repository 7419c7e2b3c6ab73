"""The name and shape of every tensor of DeepSeek V3.2 and GLM-5, before any quantisation."""

from typing import Any

from shared_ops.models.checkpoint import EMBEDDING, HEAD, Shapes
from shared_ops.models.sparse.config import has_experts, shares_topk

FINAL_NORM = "model.norm.weight"


def checkpoint_shapes(config: Any) -> Shapes:
    """For a settled config. The MTP layer is left out."""
    table = (config.vocab_size, config.hidden_size)
    shapes: Shapes = {EMBEDDING: table, FINAL_NORM: (config.hidden_size,), HEAD: table}
    for layer in range(config.num_hidden_layers):
        shapes |= _layer_shapes(config, layer)
    return shapes


def draft_shapes(config: Any) -> Shapes:
    """The MTP layer, without its copies of the embedding and the head."""
    layer, hidden = config.num_hidden_layers, config.hidden_size
    own: Shapes = {f"{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = (hidden, 2 * hidden)
    return below(f"model.layers.{layer}", own) | _layer_shapes(config, layer)


def _layer_shapes(config: Any, layer: int) -> Shapes:
    hidden = config.hidden_size
    shapes: Shapes = {
        "input_layernorm.weight": (hidden,),
        **below("self_attn", attention_shapes(config)),
        **(
            {} if shares_topk(config, layer) else below("self_attn.indexer", indexer_shapes(config))
        ),
        "post_attention_layernorm.weight": (hidden,),
        **below("mlp", layer_mlp_shapes(config, layer)),
    }
    return below(f"model.layers.{layer}", shapes)


def below(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def attention_shapes(config: Any) -> Shapes:
    hidden, heads = config.hidden_size, config.num_attention_heads
    q_rank, kv_rank = config.q_lora_rank, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    return {
        "q_a_proj.weight": (q_rank, hidden),
        "q_a_layernorm.weight": (q_rank,),
        "q_b_proj.weight": (heads * (nope + rope), q_rank),
        "kv_a_proj_with_mqa.weight": (kv_rank + rope, hidden),
        "kv_a_layernorm.weight": (kv_rank,),
        "kv_b_proj.weight": (heads * (nope + value), kv_rank),
        "o_proj.weight": (hidden, heads * value),
    }


def indexer_shapes(config: Any) -> Shapes:
    heads, width = config.index_n_heads, config.index_head_dim
    return {
        "wq_b.weight": (heads * width, config.q_lora_rank),
        "wk.weight": (width, config.hidden_size),
        "k_norm.weight": (width,),
        "k_norm.bias": (width,),
        "weights_proj.weight": (heads, config.hidden_size),
    }


def layer_mlp_shapes(config: Any, layer: int) -> Shapes:
    if has_experts(config, layer):
        return _experts(config)
    return mlp_shapes(config.hidden_size, config.intermediate_size)


def mlp_shapes(hidden: int, inner: int) -> Shapes:
    return {
        "gate_proj.weight": (inner, hidden),
        "up_proj.weight": (inner, hidden),
        "down_proj.weight": (hidden, inner),
    }


def _experts(config: Any) -> Shapes:
    hidden, inner, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    shapes: Shapes = {"gate.weight": (count, hidden), "gate.e_score_correction_bias": (count,)}
    for expert in range(count):
        shapes |= below(f"experts.{expert}", mlp_shapes(hidden, inner))
    return shapes | below("shared_experts", mlp_shapes(hidden, inner * config.n_shared_experts))
