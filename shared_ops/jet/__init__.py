"""Jet-Nemotron's operators."""

from shared_ops.jet.batch import SequenceBatch
from shared_ops.jet.core import JetWeights, jet_core
from shared_ops.jet.layout import projection_layout
from shared_ops.jet.mlp import fused_swiglu, prepare_swiglu
from shared_ops.jet.operators import dynamic_conv, gated_delta_rule, gated_rms_norm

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
