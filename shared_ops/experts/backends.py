"""The experts' backends."""

from shared_ops.runtime.dispatch import Operator, reference_backend

ROUTED_EXPERTS = Operator(
    "routed_experts", reference_backend("shared_ops.experts.reference:routed_experts")
)
