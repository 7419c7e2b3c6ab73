"""Jet-Nemotron's operators. Its single steps are in `shared_ops`, and its fused ones are here."""

from shared_ops.jet.call import JetWeights, SequenceBatch, projection_layout
from shared_ops.jet.ops import fused_swiglu, jet_core, prepare_swiglu, project_token

__all__ = [
    "JetWeights",
    "SequenceBatch",
    "fused_swiglu",
    "jet_core",
    "prepare_swiglu",
    "project_token",
    "projection_layout",
]
