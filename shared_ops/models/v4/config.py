"""The config fields of DeepSeek V4, as transformers' model reads them.

transformers' config class rewrites the released fields, and SGLang's keeps them. A settled config
has the released `compress_ratios` and `num_hash_layers` in either case.
"""

from collections.abc import Collection, Iterator
from typing import Any

from shared_ops.models.fields import Rule, default, fixed, unset

INDEXED_RATIO, DENSE_RATIO = 4, 128  # a query sees the top-k of such entries, or all of them
FP8_BLOCK = 128

_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": INDEXED_RATIO,
    "heavily_compressed_attention": DENSE_RATIO,
}
_ROPE_KEYS = {"rope_type", "type", "rope_theta"}
_YARN_KEYS = {"factor", "original_max_position_embeddings", "beta_fast", "beta_slow"}
_UNREAD_ROPE_KEYS = {"mscale", "mscale_all_dim"}  # `attention_factor` takes their place
_NEUTRAL_ROPE_VALUES = {"partial_rotary_factor": 0.125, "truncate": True, "attention_factor": 1}
_QUANTIZATION = {
    "quant_method": ("fp8", "deepseek_v4_fp8"),  # vLLM renames it
    "weight_block_size": ([FP8_BLOCK, FP8_BLOCK],),
    "activation_scheme": ("dynamic",),
    "fmt": ("e4m3", None),
    "moe_quant_algo": (None,),
    "ignored_layers": (None, []),
    "modules_to_not_convert": (None, []),
}


def ratios(config: Any) -> list[int]:
    """Each layer's tokens to a compressed entry; 0 for a layer that has only its window."""
    return list(config.compress_ratios[: config.num_hidden_layers])


def is_hashed(config: Any, layer: int) -> bool:
    """Whether a table, rather than the scores, picks a token's experts."""
    return layer < config.num_hash_layers


def pool_span(ratio: int) -> int:
    """How many tokens an entry pools: at ratio 4, the group before as well as its own."""
    return 2 * ratio if ratio == INDEXED_RATIO else ratio


def pool_width(ratio: int, entry_width: int) -> int:
    """The width of a compressor's projections, which hold a half for each entry they enter."""
    return entry_width * pool_span(ratio) // ratio


def rope_of(config: Any, compressed: bool) -> dict[str, Any]:
    """The rope parameters of layers with a compressor, or of those without."""
    rope = getattr(config, "rope_parameters", None) or {}
    if isinstance(rope.get("compress"), dict):
        return rope["compress" if compressed else "main"]
    if compressed:
        kind = rope.get("rope_type") or rope.get("type") or "default"
        return rope | {"rope_type": kind, "rope_theta": config.compress_rope_theta}
    return {"rope_type": "default", "rope_theta": config.rope_theta}


def _listed(config: Any, new: str, released: str, overridden: Collection[str]) -> list[str] | None:
    """transformers' list wins over the released field, unless the user set only that."""
    if released in overridden and new not in overridden:
        return None
    return getattr(config, new, None)


def _attention_schedule(config: Any, overridden: Collection[str]) -> Iterator[str]:
    layers = config.num_hidden_layers
    rates = {"sliding_attention": 0} | (getattr(config, "compress_rates", None) or _RATIOS)
    if rates != _RATIOS:
        yield f"compress_rates={config.compress_rates!r} (it needs 4 and 128)"
        return
    found = list(getattr(config, "compress_ratios", None) or ())
    if kinds := _listed(config, "layer_types", "compress_ratios", overridden):
        found[: len(kinds)] = [_RATIOS.get(kind) for kind in kinds]
    if len(found) < layers or any(ratio not in _RATIOS.values() for ratio in found):
        yield f"compress_ratios or layer_types (it needs 0, 4 or 128 for each of {layers} layers)"
    else:
        config.compress_ratios = found


def _expert_schedule(config: Any, overridden: Collection[str]) -> Iterator[str]:
    layers = config.num_hidden_layers
    if kinds := _listed(config, "mlp_layer_types", "num_hash_layers", overridden):
        config.num_hash_layers = hashed = list(kinds[:layers]).count("hash_moe")
        if list(kinds[:layers]) != ["hash_moe"] * hashed + ["moe"] * (layers - hashed):
            yield f"mlp_layer_types (it needs {layers} layers, with the hash_moe ones first)"
    elif not isinstance(found := config.num_hash_layers, int) or found < 0:
        yield f"num_hash_layers={found!r} (it needs 0 or more)"


def _counts(config: Any, overridden: Collection[str]) -> Iterator[str]:
    counts = (
        *("num_attention_heads", "q_lora_rank", "o_lora_rank", "o_groups", "index_topk"),
        *("index_n_heads", "n_routed_experts", "num_experts_per_tok", "hc_sinkhorn_iters"),
    )
    for field in counts:
        if not isinstance(found := getattr(config, field), int) or found < 1:
            yield f"{field}={found!r} (it needs a positive number)"
            return
    if config.num_attention_heads % config.o_groups:
        yield f"o_groups={config.o_groups} (it must divide num_attention_heads)"
    if config.num_experts_per_tok > config.n_routed_experts:
        yield f"num_experts_per_tok={config.num_experts_per_tok} (n_routed_experts is fewer)"
    if not config.swiglu_limit > 0:
        yield f"swiglu_limit={config.swiglu_limit!r} (it needs a positive number)"


def _ropes(config: Any, overridden: Collection[str]) -> Iterator[str]:
    name = "rope_parameters or rope_scaling"
    for compressed, field in ((False, "rope_theta"), (True, "compress_rope_theta")):
        rope = rope_of(config, compressed)
        if field in overridden:  # transformers has copied the file's value by then
            rope["rope_theta"] = getattr(config, field)
        if (kind := rope.get("rope_type")) not in ("default", "yarn"):
            yield f"{name} with rope_type={kind!r} (it needs 'default' or 'yarn')"
            return
        for key in sorted(rope.keys() - _ROPE_KEYS - _YARN_KEYS - _UNREAD_ROPE_KEYS):
            if key not in _NEUTRAL_ROPE_VALUES or rope[key] != _NEUTRAL_ROPE_VALUES[key]:
                yield f"{name} with {key}={rope[key]!r}"
        if kind != "yarn":
            continue
        if not (rope.get("factor") and rope.get("original_max_position_embeddings")):
            yield f"{name} without YaRN's factor and original_max_position_embeddings"
        # transformers sets this only as it converts the released spelling.
        is_nested = "compress" in config.rope_parameters
        if is_nested and "attention_factor" not in rope:
            yield f"{name} without attention_factor=1.0"


def _weight_formats(config: Any, overridden: Collection[str]) -> Iterator[str]:
    if not (quantization := getattr(config, "quantization_config", None)):
        return
    for key, served in _QUANTIZATION.items():
        if (found := quantization.get(key)) not in served:
            yield f"quantization_config with {key}={found!r} (it needs {served[0]!r})"
    if (experts := getattr(config, "expert_dtype", None)) not in ("fp4", "fp8", None):
        yield f"expert_dtype={experts!r} (it needs 'fp4' or 'fp8')"


RULES: tuple[Rule, ...] = (
    # SGLang reads this model with V3's config class.
    default(
        compress_rope_theta=160000,
        hc_eps=1e-6,
        hc_sinkhorn_iters=20,
        index_n_heads=64,
        index_topk=512,
        num_hash_layers=3,
        o_groups=8,
        o_lora_rank=1024,
        rope_theta=10000,
        swiglu_limit=10.0,
    ),
    fixed(
        hidden_act="silu",
        attention_bias=False,
        mlp_bias=False,
        is_causal=True,
        num_key_value_heads=1,
        scoring_func="sqrtsoftplus",
        tie_word_embeddings=False,
        # Built into transformers' model, but read from the config by an engine.
        n_shared_experts=1,
        norm_topk_prob=True,
        q_head_norm=True,
        topk_method="noaux_tc",
    ),
    # V4.1 and the vision model.
    unset(
        "candidate_topk_blocks",
        "engram_layer_ids",
        "hc_pre_from_prev_sublayer",
        "index_source_layer_ids",
        "kv_source_layer_ids",
        "vision_n_layers",
    ),
    _attention_schedule,
    _expert_schedule,
    _counts,
    _ropes,
    _weight_formats,
)
