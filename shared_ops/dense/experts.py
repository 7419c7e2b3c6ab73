"""A mixture of SwiGLU experts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from shared_ops.runtime.checks import check_positive


def swiglu(gate_up: torch.Tensor, limit: float | None = None) -> torch.Tensor:
    """`silu(gate) · up` of the two halves. `limit` caps the gate above, and `up` on both sides."""
    gate, up = gate_up.chunk(2, dim=-1)
    if limit is not None:
        check_positive("limit", limit)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


def swiglu_experts(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    limit: float | None = None,
) -> torch.Tensor:
    """Sums each token's chosen experts. An id of -1 is an expert that another rank holds.

    `gate_up` is `[experts, 2 * inner, hidden]` and `down` is `[experts, hidden, inner]`. `limit`
    is `swiglu`'s.
    """
    return mix_experts(x, lambda e: (gate_up[e], down[e]), expert_ids, expert_weights, limit)


def mix_experts(
    x: torch.Tensor,
    matrices: Callable[[int], tuple[torch.Tensor, torch.Tensor]],
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    limit: float | None,
) -> torch.Tensor:
    """`swiglu_experts`, with `matrices` to give an expert's two."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in expert_ids[expert_ids >= 0].unique().tolist():
        tokens, choices = torch.nonzero(expert_ids == expert, as_tuple=True)
        gate_up, down = matrices(expert)
        answer = F.linear(swiglu(F.linear(x[tokens], gate_up), limit), down)
        out.index_add_(0, tokens, answer.float() * expert_weights[tokens, choices, None])
    return out.to(x.dtype)
