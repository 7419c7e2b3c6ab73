"""A mixture of SwiGLU experts."""

import torch
import torch.nn.functional as F


def swiglu_experts(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
) -> torch.Tensor:
    """Sums each token's chosen experts. An id of -1 is an expert that another rank holds.

    `gate_up` is `[experts, 2 * inner, hidden]` and `down` is `[experts, hidden, inner]`.
    """
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in expert_ids[expert_ids >= 0].unique().tolist():
        tokens, choices = torch.nonzero(expert_ids == expert, as_tuple=True)
        gate, up = F.linear(x[tokens], gate_up[expert]).chunk(2, dim=-1)
        answer = F.linear(F.silu(gate) * up, down[expert])
        out.index_add_(0, tokens, answer.float() * expert_weights[tokens, choices, None])
    return out.to(x.dtype)
