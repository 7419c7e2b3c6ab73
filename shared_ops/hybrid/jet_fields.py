"""The fields of Jet-Nemotron's config that the authors' code reads.

The engines read many more, on behalf of other models: `is_causal`, `sliding_window`, `mlp_bias`.
Rather than list those, the config keeps only the fields that are named here.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeGuard

QUANTIZED = ("quantization_config", "compression_config")
# Besides the fields that the config class declares.
_KEPT = frozenset(
    {
        *("head_dim", "rope_theta", "rope_scaling", "partial_rotary_factor", "mamba_ssm_dtype"),
        *("bos_token_id", "eos_token_id", "pad_token_id", "torch_dtype", "auto_map"),
        *("attention_dropout", "initializer_range", "use_cache", "name_or_path", "_name_or_path"),
        *("head_dtype", "is_matryoshka", "matryoshka_dimensions"),  # vLLM's own settings
        *QUANTIZED,
    }
)
# The kinds of rope that can be served, and the parameters that transformers reads for each.
_ORIGINAL = "original_max_position_embeddings"
ROPE_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", _ORIGINAL, "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim"),
    ),
}


def drop_foreign_fields(
    rope_parameters: Mapping[str, Any] | None, max_positions: int, extra: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What remains of a config's `rope_parameters`, and of the fields its class does not declare.

    The authors' `rope_theta` and `rope_scaling` take precedence over transformers 5's spelling.
    """
    kept = {name: value for name, value in extra.items() if name in _KEPT}
    nested = extra.get("text_config")
    if isinstance(nested, Mapping) and nested.get("mamba_ssm_dtype"):
        kept["mamba_ssm_dtype"] = nested["mamba_ssm_dtype"]
    scaling = kept.pop("rope_scaling", None)
    rope = _read_rope(scaling or rope_parameters or {})
    if scaling:
        rope = _as_in_transformers_4(rope, max_positions)
    if "rope_theta" in kept:
        rope["rope_theta"] = kept.pop("rope_theta")
    return rope, kept


def _read_rope(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"rope_scaling and rope_parameters must be objects; got {given!r}")
    kind = str(given.get("type") or given.get("rope_type") or "default")
    if kind == "dynamic":  # it starts past max_position_embeddings, where an engine stops
        kind = "default"
    read = ("rope_theta", "partial_rotary_factor", *ROPE_PARAMETERS.get(kind, given))
    # transformers takes a zero as it does a null: for "not set".
    rope = {key: given[key] for key in read if given.get(key) or given.get(key) is False}
    return rope | {"rope_type": kind}


def _as_in_transformers_4(rope: dict[str, Any], max_positions: int) -> dict[str, Any]:
    """The authors pin 4.53, which reads fewer keys, and derives YaRN's factor where it can."""
    original = rope.get(_ORIGINAL) if rope["rope_type"] == "yarn" else None
    if is_positive(original) and max_positions / original != rope.get("factor"):
        raise ValueError(
            f"rope_scaling.factor={rope.get('factor')!r} must be max_position_embeddings ÷ "
            f"rope_scaling.{_ORIGINAL}, which the authors' code takes in its place"
        )
    unread = ("rope_theta", "partial_rotary_factor", "truncate")
    return {key: value for key, value in rope.items() if key not in unread}


def is_positive(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and 0 < value < math.inf
