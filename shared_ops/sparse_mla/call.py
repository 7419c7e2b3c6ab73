"""What every attention backend is given."""

from typing import NamedTuple

import torch

from shared_ops.formats.page import PageFormat


class SelectedRows(NamedTuple):
    """A cache, and the rows of it that each token attends to."""

    kv: torch.Tensor
    format: PageFormat
    indices: torch.Tensor  # [tokens, topk] or [tokens, 1, topk]
    lengths: torch.Tensor | None

    def of_tokens(self, tokens: slice) -> "SelectedRows":
        lengths = None if self.lengths is None else self.lengths[tokens]
        return self._replace(indices=self.indices[tokens], lengths=lengths)


class AttentionCall(NamedTuple):
    """Checked arguments of `sparse_mla_attention`, and the three tensors to fill."""

    q: torch.Tensor
    cache: SelectedRows
    sm_scale: float
    attn_sink: torch.Tensor | None
    batch_invariant: bool
    out: torch.Tensor
    max_logits: torch.Tensor
    lse: torch.Tensor
    extra: SelectedRows | None = None  # a second cache in the same format, under the same softmax

    @property
    def caches(self) -> tuple[SelectedRows, ...]:
        return (self.cache,) if self.extra is None else (self.cache, self.extra)

    @property
    def columns(self) -> int:
        """A token's columns in both caches. Those of `extra` count as following the others."""
        return sum(cache.indices.shape[-1] for cache in self.caches)

    def of_tokens(self, start: int, end: int) -> "AttentionCall":
        if end - start == len(self.q):
            return self
        names = ("q", "out", "max_logits", "lse")
        sliced = {name: getattr(self, name)[start:end] for name in names}
        cache, *extra = (cache.of_tokens(slice(start, end)) for cache in self.caches)
        return self._replace(cache=cache, extra=extra[0] if extra else None, **sliced)
