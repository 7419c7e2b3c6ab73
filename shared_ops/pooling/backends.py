"""The pooling operators' backends."""

from shared_ops.runtime.dispatch import Operator, reference_backend

GATED_POOL = Operator("gated_pool", reference_backend("shared_ops.pooling.reference:gated_pool"))
POOLS_TO_TOKENS = Operator(
    "pools_to_tokens", reference_backend("shared_ops.pooling.reference:pools_to_tokens")
)
