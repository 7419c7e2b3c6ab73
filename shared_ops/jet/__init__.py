"""Jet-Nemotron's operators."""

from shared_ops.jet.call import JetWeights, SequenceBatch, projection_layout
from shared_ops.jet.ops import (
    dynamic_conv,
    fused_swiglu,
    gated_delta_rule,
    gated_rms_norm,
    jet_core,
    prepare_swiglu,
)

__all__ = [
    "JetWeights",
    "SequenceBatch",
    "dynamic_conv",
    "fused_swiglu",
    "gated_delta_rule",
    "gated_rms_norm",
    "jet_core",
    "prepare_swiglu",
    "projection_layout",
]
