"""The name and shape of every tensor of GLM-5.3-Flash, before any quantisation."""

from typing import Any

from shared_ops.models.checkpoint import HEAD, Shapes
from shared_ops.models.glm53.config import is_linear
from shared_ops.models.sparse.tensors import (
    attention_shapes,
    below,
    indexer_shapes,
    layer_mlp_shapes,
    mlp_shapes,
)

TEXT, TOWER = "model.language_model", "model.visual"


def text_shapes(config: Any) -> Shapes:
    """For the language model's settled config. The MTP layer is left out."""
    table = (config.vocab_size, config.hidden_size)
    shapes: Shapes = {"embed_tokens.weight": table, "norm.weight": (config.hidden_size,)}
    for layer in range(config.num_hidden_layers):
        shapes |= below(f"layers.{layer}", _layer(config, layer))
    return below(TEXT, shapes) | {HEAD: table}


def _layer(config: Any, layer: int) -> Shapes:
    return {
        "input_layernorm.weight": (config.hidden_size,),
        **below("self_attn", _linear(config) if is_linear(config, layer) else _sparse(config)),
        "post_attention_layernorm.weight": (config.hidden_size,),
        **below("mlp", layer_mlp_shapes(config, layer)),
        **mixing_shapes(config),
    }


def mixing_shapes(config: Any) -> Shapes:
    """A layer's weights for its residual streams."""
    streams = config.hc_mult
    mixes = (2 + streams) * streams
    own: Shapes = {"fn": (mixes, streams * config.hidden_size), "base": (mixes,), "scale": (3,)}
    return {f"hc_{part}_{name}": own[name] for part in ("attn", "ffn") for name in own}


def _sparse(config: Any) -> Shapes:
    pooling: Shapes = {
        "index_kpool_compress_gate": (config.index_head_dim, config.hidden_size),
        "index_kpool_compress_ape": (config.index_kpool, config.index_head_dim),
    }
    return attention_shapes(config) | below("indexer", indexer_shapes(config) | pooling)


def _linear(config: Any) -> Shapes:
    hidden, heads, width = config.hidden_size, config.linear_num_heads, config.linear_head_dim
    channels = heads * width
    shapes: Shapes = {
        "A_log": (heads,),
        "dt_bias": (channels,),
        "b_proj.weight": (heads, hidden),
        "o_norm.weight": (width,),
        "o_proj.weight": (hidden, channels),
    }
    for part in "qkv":
        shapes[f"{part}_proj.weight"] = (channels, hidden)
        shapes[f"{part}_conv1d.weight"] = (channels, 1, config.linear_conv_kernel_dim)
    for gate in "fg":
        shapes[f"{gate}_a_proj.weight"] = (width, hidden)
        shapes[f"{gate}_b_proj.weight"] = (channels, width)
    return shapes


def tower_shapes(config: Any) -> Shapes:
    """For the vision tower's config."""
    hidden, out = config.hidden_size, config.out_hidden_size
    patch = (config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size)
    merged = (hidden, config.spatial_merge_size, config.spatial_merge_size)
    block = _with_biases(
        {"attn.qkv.weight": (3 * hidden, hidden), "attn.proj.weight": (hidden, hidden)}
        | below("mlp", mlp_shapes(hidden, config.intermediate_size))
    )
    block |= {f"norm{number}.weight": (hidden,) for number in (1, 2)}
    block |= {f"attn.{part}_norm.weight": (hidden // config.num_heads,) for part in "qk"}
    shapes = _with_biases(
        {
            "patch_embed.proj.weight": (hidden, *patch),
            "downsample.weight": (out, *merged),
            "merger.post_projection_norm.weight": (out,),
        }
    )
    shapes |= {"post_layernorm.weight": (hidden,), "merger.proj.weight": (out, out)}
    shapes |= below("merger", mlp_shapes(out, config.projection_intermediate_size))
    for number in range(config.depth):
        shapes |= below(f"blocks.{number}", block)
    return below(TOWER, shapes)


def _with_biases(weights: Shapes) -> Shapes:
    return weights | {name.replace("weight", "bias"): shape[:1] for name, shape in weights.items()}
