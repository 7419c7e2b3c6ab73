"""The values of Jet-Nemotron's config fields that can be served."""

from collections.abc import Collection, Iterator
from typing import Any

from shared_ops.hybrid.jet_fields import QUANTIZED, ROPE_PARAMETERS, is_positive
from shared_ops.models.fields import Rule, unset


def _structure(config: Any, overridden: Collection[str]) -> Iterator[str]:
    """An engine applies overrides after the config has checked itself."""
    config.validate()
    if not getattr(config, "is_causal", True):
        yield "is_causal=False (the model has no such field)"


def _unquantized(config: Any, overridden: Collection[str]) -> Iterator[str]:
    for name in QUANTIZED:
        if getattr(config, name, None):
            yield f"{name} (the checkpoint must be unquantized)"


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
    if kind not in ROPE_PARAMETERS:
        yield f"rope_scaling of type {kind!r} (it needs {' or '.join(ROPE_PARAMETERS)})"
        return
    for key in sorted(rope.keys() - {"rope_type", "rope_theta", *ROPE_PARAMETERS[kind]}):
        yield f"rope_scaling.{key}"
    theta, factor = rope.get("rope_theta"), rope.get("factor")
    if not is_positive(theta) or getattr(config, "rope_theta", theta) != theta:
        yield "rope_theta (it needs one positive value; an override goes inside rope_parameters)"
    if kind != "default" and not is_positive(factor):
        yield f"rope_scaling.factor={factor!r} (it needs a positive number)"


RULES: tuple[Rule, ...] = (
    _structure,
    _unquantized,
    _rope,
    # Only an override on the command line can bring these back.
    unset("sliding_window", "attention_chunk_size", "use_bidirectional_attention"),
    unset("final_logit_softcapping", "kv_lora_rank", "num_kv_shared_layers"),
    unset("mrope_section", "dual_chunk_attention_config", "is_encoder_decoder"),
)
