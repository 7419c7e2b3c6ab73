"""The tensors of a Jet-Nemotron checkpoint."""

from typing import TYPE_CHECKING

from shared_ops.models.checkpoint import EMBEDDING, HEAD, Shapes
from shared_ops.models.jet.mixer import FEATURES, GENERATOR

if TYPE_CHECKING:
    from shared_ops.hybrid import JetNemotronConfig


def _jet_shapes(config: "JetNemotronConfig") -> Shapes:
    block, hidden = config.jet_block, config.hidden_size
    heads = block.num_heads
    keys, values = heads * block.head_dim, heads * block.head_v_dim
    rows = {"q": keys, "k": keys, "v": values, "g": values, "a": heads, "b": heads}
    return {
        **{f"{part}_proj.weight": (size, hidden) for part, size in rows.items()},
        f"{FEATURES}.weight": (block.generator_size, hidden),
        f"{GENERATOR}.w2.weight": (values * block.conv_size, block.generator_size),
        f"{GENERATOR}.w2.bias": (values * block.conv_size,),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "o_norm.weight": (block.head_v_dim,),
        "o_proj.weight": (hidden, values),
    }


def _attention_shapes(config: "JetNemotronConfig") -> Shapes:
    queries = config.num_attention_heads * config.attention_head_dim
    keys = config.num_key_value_heads * config.attention_head_dim
    rows = {"q": queries, "k": keys, "v": keys}
    return {
        **{f"{part}_proj.weight": (size, config.hidden_size) for part, size in rows.items()},
        **{f"{part}_proj.bias": (size,) for part, size in rows.items()},
        "o_proj.weight": (config.hidden_size, queries),
    }


def checkpoint_shapes(config: "JetNemotronConfig") -> Shapes:
    """The name and shape of every tensor that a checkpoint of this config must hold."""
    hidden, inner = config.hidden_size, config.intermediate_size
    shapes: Shapes = {EMBEDDING: (config.vocab_size, hidden), "model.norm.weight": (hidden,)}
    if not config.tie_word_embeddings:
        shapes[HEAD] = shapes[EMBEDDING]
    for layer in range(config.num_hidden_layers):
        is_jet = layer in config.linear_layer_ids
        mixer = _jet_shapes(config) if is_jet else _attention_shapes(config)
        tensors = {
            "input_layernorm.weight": (hidden,),
            **{f"self_attn.{name}": shape for name, shape in mixer.items()},
            "post_attention_layernorm.weight": (hidden,),
            "mlp.gate_proj.weight": (inner, hidden),
            "mlp.up_proj.weight": (inner, hidden),
            "mlp.down_proj.weight": (hidden, inner),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in tensors.items()}
    return shapes
