"""The config fields that the authors' code reads, and the values of theirs that can be served.

The engines read many more, on behalf of other models: `is_causal`, `sliding_window`, `mlp_bias`.
Rather than list those, the config keeps only the fields that are named here.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from typing import Any

from shared_ops.models.fields import Rule

_QUANTIZED = ("quantization_config", "compression_config")
# Besides the fields that the config class declares.
_KEPT = frozenset(
    {
        *("head_dim", "rope_theta", "rope_scaling", "partial_rotary_factor", "mamba_ssm_dtype"),
        *("bos_token_id", "eos_token_id", "pad_token_id", "torch_dtype", "auto_map"),
        *("attention_dropout", "initializer_range", "use_cache", "name_or_path", "_name_or_path"),
        *_QUANTIZED,
    }
)
_ROPE_BASICS = ("rope_type", "rope_theta")
# Each kind of rope that transformers and both engines compute alike, and its parameters.
_ROPE_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow"),
}
# These mean something to transformers, and something else to an engine: kept, to be refused.
_DISPUTED = {"yarn": ("attention_factor", "mscale", "mscale_all_dim", "truncate")}


def drop_foreign_fields(
    rope_parameters: Mapping[str, Any] | None, extra: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What remains of a config's `rope_parameters`, and of the fields its class does not declare.

    The authors' `rope_theta` and `rope_scaling` take precedence over transformers 5's spelling.
    """
    kept = {name: value for name, value in extra.items() if name in _KEPT}
    nested = extra.get("text_config")
    if isinstance(nested, Mapping) and nested.get("mamba_ssm_dtype"):
        kept["mamba_ssm_dtype"] = nested["mamba_ssm_dtype"]
    rope = kept.pop("rope_scaling", None) or rope_parameters or {}
    if not isinstance(rope, Mapping):
        raise ValueError(f"rope_scaling and rope_parameters must be objects; got {rope!r}")
    kind = str(rope.get("type") or rope.get("rope_type") or "default")
    if kind in _ROPE_PARAMETERS:
        read = ("rope_theta", "partial_rotary_factor", *_ROPE_PARAMETERS[kind])
        rope = {key: rope[key] for key in (*read, *_DISPUTED.get(kind, ())) if key in rope}
    rope = {key: value for key, value in rope.items() if key != "type" and value is not None}
    if "rope_theta" in kept:
        rope["rope_theta"] = kept.pop("rope_theta")
    return rope | {"rope_type": kind}, kept


def _overrides(config: Any, overridden: Collection[str]) -> Iterator[str]:
    """An engine applies them after the config has checked itself."""
    config.validate()
    for name in sorted(set(overridden) - _KEPT - {field.name for field in fields(config)}):
        yield f"{name} (the model has no such field)"


def _unquantized(config: Any, overridden: Collection[str]) -> Iterator[str]:
    for name in _QUANTIZED:
        if getattr(config, name, None):
            yield f"{name} (the checkpoint must be unquantized)"


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _rope(config: Any, overridden: Collection[str]) -> Iterator[str]:
    rope = dict(config.rope_parameters or {})
    kind = rope.pop("type", None) or rope.get("rope_type", "default")
    # The authors' code sizes its tables by this factor, and then fails to rotate whole heads.
    for factor in {
        rope.pop("partial_rotary_factor", 1),
        getattr(config, "partial_rotary_factor", 1),
    }:
        if factor not in (1, None):
            yield f"partial_rotary_factor={factor!r} (it needs 1)"
    if kind not in _ROPE_PARAMETERS:
        yield f"rope_scaling of type {kind!r} (it needs {' or '.join(_ROPE_PARAMETERS)})"
        return
    for key in sorted(rope.keys() - {*_ROPE_BASICS, *_ROPE_PARAMETERS[kind]}):
        yield f"rope_scaling.{key}"
    theta, factor = rope.get("rope_theta"), rope.get("factor")
    if not _is_positive(theta) or getattr(config, "rope_theta", theta) != theta:
        yield "rope_theta (it needs one positive value; an override goes inside rope_parameters)"
    if kind != "default" and not _is_positive(factor):
        yield f"rope_scaling.factor={factor!r} (it needs a positive number)"
    elif kind == "yarn":
        # The transformers that the authors pin takes this ratio for the factor; the engines do not.
        original = rope.get("original_max_position_embeddings")
        if not _is_positive(original) or config.max_position_embeddings / original != factor:
            yield (
                f"rope_scaling.factor={factor!r} (it needs to be max_position_embeddings "
                "÷ rope_scaling.original_max_position_embeddings)"
            )


RULES: tuple[Rule, ...] = (_overrides, _unquantized, _rope)
