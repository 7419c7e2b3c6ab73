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

    def of_tokens(self, start: int, end: int) -> "AttentionCall":
        if end - start == len(self.q):
            return self
        names = ("q", "indices", "topk_length", "out", "max_logits", "lse")
        tensors = {name: getattr(self, name) for name in names}
        return self._replace(**{n: t[start:end] for n, t in tensors.items() if t is not None})
