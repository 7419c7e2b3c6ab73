"""Jet-Nemotron's operators, and the mixer that both engines build from them."""

from shared_ops.jet.batch import SequenceBatch
from shared_ops.jet.checkpoint import checkpoint_shapes, load_checkpoint
from shared_ops.jet.core import JetWeights, jet_core
from shared_ops.jet.mixer import JetMixer
from shared_ops.jet.operators import dynamic_conv, gated_delta_rule, gated_rms_norm

__all__ = [
    "JetMixer",
    "JetWeights",
    "SequenceBatch",
    "checkpoint_shapes",
    "dynamic_conv",
    "gated_delta_rule",
    "gated_rms_norm",
    "jet_core",
    "load_checkpoint",
]
