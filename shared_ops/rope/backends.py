"""Rope's backends."""

import torch

from shared_ops.runtime.dispatch import Operator, reference_backend, triton_backend

_MAX_DIM = 4096  # a program holds whole heads in its registers


def too_wide(device: torch.device, dtype: torch.dtype, dim: int = 512) -> str | None:
    return f"it takes up to {_MAX_DIM} channels, not {dim}" if dim > _MAX_DIM else None


APPLY_ROPE = Operator(
    "apply_rope",
    triton_backend("shared_ops.rope.portable:apply_rope", refusal=too_wide),
    reference_backend("shared_ops.rope.reference:apply_rope"),
)
