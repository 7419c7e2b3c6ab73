"""Putting the encoder override in place."""

from vllm_plugin.compat.encoder_layers import SUBSTITUTE_LAYERS
from vllm_plugin.encoder.choice import reason_to_keep_vllms


def register() -> str | None:
    if reason := reason_to_keep_vllms():
        return reason
    SUBSTITUTE_LAYERS.apply()
    return None
