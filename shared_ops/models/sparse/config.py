"""The config fields of DeepSeek V3.2 and GLM-5, as transformers' models read them."""

from collections.abc import Collection, Iterator
from typing import Any

from shared_ops.models.fields import Rule, default, fixed, unset

# transformers' norms of the query and key latents, and of the index key, ignore `rms_norm_eps`.
INNER_NORM_EPS = 1e-6

_SCHEDULE_FIELDS = {"index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"}

_YARN_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    "factor",
    "original_max_position_embeddings",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
}
_NEUTRAL_ROPE_VALUES = {"partial_rotary_factor": 1.0, "truncate": True, "attention_factor": None}


def shares_topk(config: Any, layer: int) -> bool:
    """Whether a layer of a settled config has no indexer. An MTP layer always has one."""
    return config.index_topk_pattern[layer : layer + 1] == "S"


def has_experts(config: Any, layer: int) -> bool:
    return layer >= config.first_k_dense_replace


def _scheduled_indexers(config: Any) -> list[str]:
    if (pattern := getattr(config, "index_topk_pattern", None)) is not None:
        return [{"F": "full", "S": "shared"}.get(kind, kind) for kind in pattern]
    every = max(getattr(config, "index_topk_freq", None) or 1, 1)
    offset = getattr(config, "index_skip_topk_offset", None)
    lead = 1 if offset is None else offset - 1
    layers = range(config.num_hidden_layers)
    return ["shared" if max(layer - lead, 0) % every else "full" for layer in layers]


def _indexers(config: Any, overridden: Collection[str]) -> Iterator[str]:
    """SGLang reads `indexer_types`, and vLLM only the pattern, so both are written."""
    kinds = getattr(config, "indexer_types", None)
    if kinds is None or ("indexer_types" not in overridden and _SCHEDULE_FIELDS & set(overridden)):
        kinds = _scheduled_indexers(config)
    source = "indexer_types or index_topk_pattern"  # transformers derives one from the other
    layers = config.num_hidden_layers
    if len(kinds) < layers or any(kind not in ("full", "shared") for kind in kinds):
        yield f"{source} (it must make each of the {layers} layers full or shared)"
    elif kinds[0] == "shared":
        yield f"{source} (its first layer has no indexer)"
    else:
        config.indexer_types = list(kinds[:layers])
        config.index_topk_pattern = "".join(kind[0].upper() for kind in config.indexer_types)


def _indexer_in_every_layer(config: Any, overridden: Collection[str]) -> Iterator[str]:
    """transformers' V3.2 never shares a top-k, so only the user can ask for that."""
    fields = sorted({"indexer_types", *_SCHEDULE_FIELDS})
    given = [field for field in fields if getattr(config, field, None) is not None]
    faults = list(_indexers(config, overridden))
    yield from faults
    if not faults and "S" in config.index_topk_pattern and not set(given) & set(overridden):
        yield f"{', '.join(given)} in config.json (to share a top-k, override it at start-up)"


def settle_mlps(config: Any, overridden: Collection[str]) -> Iterator[str]:
    """transformers reads `mlp_layer_types`, and the engines the number of dense layers."""
    if (kinds := getattr(config, "mlp_layer_types", None)) is None:
        return
    layers = config.num_hidden_layers
    if "first_k_dense_replace" in overridden and "mlp_layer_types" not in overridden:
        dense = min(config.first_k_dense_replace, layers)
    else:
        dense = list(kinds[:layers]).count("dense")
    if list(kinds[:layers]) != ["dense"] * dense + ["sparse"] * (layers - dense):
        yield "mlp_layer_types (it needs first_k_dense_replace dense layers, then sparse ones)"
    else:
        config.first_k_dense_replace = dense


def check_counts(config: Any, overridden: Collection[str]) -> Iterator[str]:
    experts, groups = config.n_routed_experts, config.n_group
    for field, value in (
        ("num_key_value_heads", config.num_attention_heads),
        ("num_experts", experts),
    ):
        if (found := getattr(config, field, None)) not in (None, value):
            yield f"{field}={found!r} (it needs {value})"
    for field in ("q_lora_rank", "index_topk", "index_n_heads", "n_shared_experts", "n_group"):
        if not isinstance(found := getattr(config, field), int) or found < 1:
            yield f"{field}={found!r} (it needs a positive number)"
            return
    if experts % groups or experts < 2 * groups:
        yield f"n_group={groups} (it must split n_routed_experts into groups of two or more)"
    elif not 1 <= (config.topk_group or 0) <= groups:
        yield f"topk_group={config.topk_group} (it needs 1 to n_group, which is {groups})"
    elif not 1 <= (config.num_experts_per_tok or 0) <= experts // groups * config.topk_group:
        yield f"num_experts_per_tok={config.num_experts_per_tok} (topk_group groups hold fewer)"


def _rope(config: Any, overridden: Collection[str]) -> Iterator[str]:
    """The engines run every scaled rope as YaRN, and differ from transformers in its corners."""
    rope, name = config.rope_parameters, "rope_parameters or rope_scaling"
    # An engine renames YaRN in place as it builds the model.
    if (kind := rope.get("rope_type")) not in ("default", "yarn", "deepseek_yarn"):
        yield f"{name} with rope_type={kind!r} (it needs 'default' or 'yarn')"
        return
    # Beside a plain rope, nothing reads YaRN's keys.
    for key in sorted(rope.keys() - _YARN_KEYS):
        if key not in _NEUTRAL_ROPE_VALUES or rope[key] != _NEUTRAL_ROPE_VALUES[key]:
            yield f"{name} with {key}={rope[key]!r}"
    if kind == "default":
        return
    # The engines divide by the second magnitude even if it stands alone; transformers needs both.
    mscale, all_dims = rope.get("mscale", 1), rope.get("mscale_all_dim", 0)
    if not (rope.get("mscale") and all_dims) and (mscale, all_dims) != (1, 0):
        yield f"{name} with only one of mscale and mscale_all_dim"
    rope["beta_fast"], rope["beta_slow"] = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
    positions = (rope.get("factor") or 0) * rope["original_max_position_embeddings"]
    if positions < config.max_position_embeddings:
        yield (
            f"max_position_embeddings={config.max_position_embeddings} (YaRN's factor × "
            f"original_max_position_embeddings reaches {positions:g})"
        )


_COMMON: tuple[Rule, ...] = (
    fixed(
        hidden_act="silu",
        attention_bias=False,
        is_causal=True,
        # Built into transformers' model, but read from the config by an engine.
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_layer_freq=1,
        rope_interleave=True,
        index_rope_dim=64,
        index_kpool=1,
        index_k_norm_type="layer",
        index_k_norm_eps=INNER_NORM_EPS,
        cli_factor=1,
    ),
    unset(
        "index_init_tokens",
        "index_local_tokens",
        "indexer_ssmax_scaling",
        "kv_sharing_config",
        "learnable_sink",
        "llama_4_scaling",
        "mla_nope",
        "nope_layer_flags",
        "num_hash_layers",
        "sliding_window",
        "ssmax_scaling",
        "swiglu_limit",
    ),
    check_counts,
    settle_mlps,
    _rope,
)
DEEPSEEK_V32_RULES: tuple[Rule, ...] = (
    default(index_topk=2048, index_n_heads=64),  # SGLang reads this model with V3's config class
    fixed(indexer_rope_interleave=False),
    *_COMMON,
    _indexer_in_every_layer,
)
GLM_5_RULES: tuple[Rule, ...] = (fixed(indexer_rope_interleave=True), *_COMMON, _indexers)
