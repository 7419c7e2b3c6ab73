"""What every attention backend is given."""

from typing import NamedTuple

import torch


class AttentionCall(NamedTuple):
    """Checked arguments of `sparse_mla_attention`, and the three tensors to fill."""

    q: torch.Tensor
    kv: torch.Tensor
    indices: torch.Tensor  # [tokens, topk] or [tokens, 1, topk]
    sm_scale: float
    topk_length: torch.Tensor | None
    attn_sink: torch.Tensor | None
    kv_format: str
    batch_invariant: bool
    out: torch.Tensor
    max_logits: torch.Tensor
    lse: torch.Tensor
