"""The pooling operators' backends."""

from shared_ops.rope.backends import too_wide
from shared_ops.runtime.dispatch import Operator, reference_backend, triton_backend

GATED_POOL = Operator(
    "gated_pool",
    triton_backend("shared_ops.pooling.portable:gated_pool", refusal=too_wide),
    reference_backend("shared_ops.pooling.reference:gated_pool"),
)
POOLS_TO_TOKENS = Operator(
    "pools_to_tokens",
    triton_backend("shared_ops.pooling.portable:pools_to_tokens"),
    reference_backend("shared_ops.pooling.reference:pools_to_tokens"),
)
