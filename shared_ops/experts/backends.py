"""The experts' backends."""

import torch

from shared_ops.runtime.dispatch import HALF_DTYPES, Operator, reference_backend, triton_backend

_MAX_EXPERTS = 2048  # a program finds its tile from all the experts' counts at once


def _too_many(device: torch.device, dtype: torch.dtype, experts: int = 256) -> str | None:
    if experts > _MAX_EXPERTS:
        return f"it takes up to {_MAX_EXPERTS} experts, not {experts}"
    return None


ROUTED_EXPERTS = Operator(
    "routed_experts",
    triton_backend("shared_ops.experts.portable:routed_experts", HALF_DTYPES, _too_many),
    reference_backend("shared_ops.experts.reference:routed_experts"),
)
