"""The config fields of GLM-5.3-Flash, as transformers' model reads them."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from shared_ops.models.families import text_config
from shared_ops.models.fields import Rule, fixed, unset
from shared_ops.models.sparse.config import check_counts, settle_mlps

_LINEAR = "linear_attention"
_STEEPEST_DECAY = -5.0  # the engines' chunked kernels overflow beyond it
# What the whole model's config holds for itself, though the language model's has it too.
_SHARED_FIELDS = {
    "architectures",
    "dtype",
    "model_type",
    "quantization_config",
    "tie_word_embeddings",
}


def is_linear(config: Any, layer: int) -> bool:
    """Whether a layer of the language model has linear attention. The others are sparse."""
    return config.layer_types[layer] == _LINEAR


def stages_without_both_kinds(config: Any, stages: Iterable[range]) -> list[range]:
    """The engines size a pipeline stage's caches from one layer of each kind."""
    return [stage for stage in stages if len({is_linear(config, layer) for layer in stage}) < 2]


def _layers(config: Any, overridden: Collection[str]) -> Iterator[str]:
    """transformers and vLLM read `layer_types` and `linear_*`, and SGLang `linear_attn_config`."""
    layers = range(config.num_hidden_layers)
    for field in ("layer_types", "indexer_types"):
        if len(getattr(config, field)) < len(layers):
            yield f"{field} (it needs an entry for each of the {len(layers)} layers)"
            return
    sparse = [layer for layer in layers if not is_linear(config, layer)]
    if stages_without_both_kinds(config, [layers]):
        yield "layer_types (it needs linear and sparse layers)"
    if any(config.indexer_types[layer] != "full" for layer in sparse):
        yield "indexer_types or index_topk_pattern (each sparse layer needs its own indexer)"
    config.indexer_types, config.index_topk_pattern = ["full"] * len(layers), "F" * len(layers)
    config.linear_attn_config = {
        "num_heads": config.linear_num_heads,
        "head_dim": config.linear_head_dim,
        "short_conv_kernel_size": config.linear_conv_kernel_dim,
        "gate_lower_bound": config.linear_lower_bound,
        "kda_layers": [layer for layer in layers if layer not in sparse],
        "full_attn_layers": sparse,
    }


def _limits(config: Any, overridden: Collection[str]) -> Iterator[str]:
    if (bound := config.linear_lower_bound) is None or not _STEEPEST_DECAY <= bound < 0:
        yield f"linear_lower_bound={bound!r} (it needs {_STEEPEST_DECAY} or more, below 0)"
    for field in ("swiglu_limit", "hc_sinkhorn_iters", "linear_num_heads"):
        if not (found := getattr(config, field)) > 0:
            yield f"{field}={found!r} (it needs a positive number)"
    if config.index_topk % config.index_kpool:
        yield f"index_topk={config.index_topk} (it needs a multiple of index_kpool)"


_TEXT_RULES: tuple[Rule, ...] = (
    fixed(
        hidden_act="silu",
        attention_bias=False,
        is_causal=True,
        tie_word_embeddings=False,
        index_kpool_always_select_tail=True,
        # Built into transformers' model, but read from the config by an engine.
        mhc=True,
        mla_use_nope=True,
        index_kpool_compress=True,
        indexer_rope_interleave=True,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_router_dtype="float32",
        moe_layer_freq=1,
        cli_factor=1,
    ),
    unset(
        "kv_sharing_config",
        "learnable_sink",
        "llama_4_scaling",
        "num_hash_layers",
        "sliding_window",
        "ssmax_scaling",
    ),
    check_counts,
    settle_mlps,
    _layers,
    _limits,
)
_VISION_RULE = fixed(
    hidden_act="silu",
    attention_bias=True,
    rope_parameters={"rope_theta": 10000.0, "rope_type": "axial"},
)


def _language_model(config: Any, overridden: Collection[str]) -> Iterator[str]:
    for rule in _TEXT_RULES:
        yield from rule(text_config(config), ())


def _whole_model(config: Any, overridden: Collection[str]) -> Iterator[str]:
    if (text := text_config(config)) is config:
        return
    yield from fixed(tie_word_embeddings=False)(config, overridden)
    for field in sorted(vars(text).keys() & set(overridden) - _SHARED_FIELDS):
        yield f"{field} overridden outside text_config, where the model would not see it"
    vision = config.vision_config
    yield from (f"vision_config.{fault}" for fault in _VISION_RULE(vision, ()))


RULES: tuple[Rule, ...] = (_language_model, _whole_model)
