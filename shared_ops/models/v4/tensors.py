"""The released name and shape of every tensor of DeepSeek V4, before any quantisation."""

import re
from typing import Any

from shared_ops.models.checkpoint import Shapes
from shared_ops.models.v4.config import INDEXED_RATIO, is_hashed, pool_width, ratios

EMBEDDING = "embed.weight"
ROUTED_EXPERT = re.compile(r"(layers\.\d+\.ffn\.experts)\.(\d+)\.(w[123])\.(weight|scale)")
# The other matrices that a quantised checkpoint holds in block-fp8.
BLOCK_FP8 = re.compile(r".+\.(attn\.(wq_a|wkv|wo_a|wo_b)|wq_b|shared_experts\.w[123])\.weight")


def checkpoint_shapes(config: Any) -> Shapes:
    """For a settled config. The MTP layer is left out."""
    hidden, streams = config.hidden_size, config.hc_mult
    table = (config.vocab_size, hidden)
    shapes: Shapes = {EMBEDDING: table, "norm.weight": (hidden,), "head.weight": table}
    shapes |= _mixing("hc_head", config, streams, parts=1)
    for layer, ratio in enumerate(ratios(config)):
        own = _below("attn", _attention(config, ratio)) | _below("ffn", _experts(config, layer))
        for sublayer in ("attn", "ffn"):
            own[f"{sublayer}_norm.weight"] = (hidden,)
            own |= _mixing(f"hc_{sublayer}", config, (2 + streams) * streams, parts=3)
        shapes |= _below(f"layers.{layer}", own)
    return shapes


def _below(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _mixing(name: str, config: Any, outputs: int, parts: int) -> Shapes:
    inputs = config.hc_mult * config.hidden_size
    return {f"{name}_fn": (outputs, inputs), f"{name}_base": (outputs,), f"{name}_scale": (parts,)}


def _attention(config: Any, ratio: int) -> Shapes:
    hidden, heads, row = config.hidden_size, config.num_attention_heads, config.head_dim
    q_rank, grouped = config.q_lora_rank, config.o_groups * config.o_lora_rank
    shapes: Shapes = {
        "attn_sink": (heads,),
        "wq_a.weight": (q_rank, hidden),
        "q_norm.weight": (q_rank,),
        "wq_b.weight": (heads * row, q_rank),
        "wkv.weight": (row, hidden),
        "kv_norm.weight": (row,),
        "wo_a.weight": (grouped, heads * row // config.o_groups),
        "wo_b.weight": (hidden, grouped),
    }
    if ratio:
        shapes |= _below("compressor", _compressor(hidden, ratio, row))
    if ratio == INDEXED_RATIO:
        shapes |= _below("indexer.compressor", _compressor(hidden, ratio, config.index_head_dim))
        shapes["indexer.wq_b.weight"] = (config.index_n_heads * config.index_head_dim, q_rank)
        shapes["indexer.weights_proj.weight"] = (config.index_n_heads, hidden)
    return shapes


def _compressor(hidden: int, ratio: int, entry_width: int) -> Shapes:
    width = pool_width(ratio, entry_width)
    return {
        "wkv.weight": (width, hidden),
        "wgate.weight": (width, hidden),
        "ape": (ratio, width),
        "norm.weight": (entry_width,),
    }


def _experts(config: Any, layer: int) -> Shapes:
    hidden, inner, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    shapes: Shapes = {"gate.weight": (count, hidden)}
    if is_hashed(config, layer):
        shapes["gate.tid2eid"] = (config.vocab_size, config.num_experts_per_tok)
    else:
        shapes["gate.bias"] = (count,)
    widening = (inner, hidden)
    mlp: Shapes = {"w1.weight": widening, "w3.weight": widening, "w2.weight": (hidden, inner)}
    for expert in ("shared_experts", *(f"experts.{number}" for number in range(count))):
        shapes |= _below(expert, mlp)
    return shapes
