"""The steps of a sparse attention layer that both engines run, in their order."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from shared_ops import (
    indexer_topk,
    quantize_index_queries,
    sparse_mla_attention,
    write_index_cache,
    write_mla_cache,
)
from shared_ops.models.sparse.config import INNER_NORM_EPS
from shared_ops.runtime.arithmetic import round_up

_KEYS_GRANULE = 1024

Rope = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


@dataclass
class TokenMap:
    """Where each token of a batch finds its keys."""

    block_table: torch.Tensor  # int32 [requests, pages]
    request_ids: torch.Tensor  # int32 [tokens]; -1 for padding
    key_counts: torch.Tensor  # int32 [tokens]
    max_keys: int


def set_latent_norm_eps(model: nn.Module) -> None:
    """Both engines build these norms with `rms_norm_eps`."""
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = INNER_NORM_EPS


def index_operands(
    q: torch.Tensor,
    k: torch.Tensor,
    weights: torch.Tensor,
    positions: torch.Tensor,
    rope: Rope,
    rope_width: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The e4m3 queries, their weights and the keys, from the indexer's projections.

    Overwrites q [tokens, heads × dim] and the normed k [tokens, dim]. The model also scales the
    weights by positive constants, which changes no selection.
    """
    q = q.unflatten(-1, (-1, k.shape[-1]))
    parts = q[..., :rope_width], k[:, None, :rope_width]
    for part, turned in zip(parts, rope(positions, *parts), strict=True):
        # An engine's rope may work in place, and torch may refuse to copy a view onto itself.
        if torch.compiler.is_compiling() or turned.data_ptr() != part.data_ptr():
            part.copy_(turned.reshape(part.shape))
    return *quantize_index_queries(q, weights), k


def select_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    k: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    tokens: TokenMap,
    topk: int,
    *,
    as_slots: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Caches the batch's index keys at `slots`, then gives each token's top-k."""
    write_index_cache(k, cache, slots)
    return indexer_topk(
        *(q, weights, cache, tokens.block_table, tokens.request_ids, tokens.key_counts, topk),
        # Rounded, so that one decode step replays the call of the step before.
        max_keys=round_up(tokens.max_keys, _KEYS_GRANULE),
        as_slots=as_slots,
        out=out,
    )


@dataclass(frozen=True)
class LatentAttention:
    """A layer's attention over its cache of latent rows."""

    latent_width: int
    kv_format: str
    batch_invariant: bool = False

    def write(
        self, latent: torch.Tensor, rope: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
    ) -> None:
        write_mla_cache(latent, rope, cache, slots, kv_format=self.kv_format)

    def attend(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        selected_slots: torch.Tensor,
        tokens: TokenMap,
        scale: float,
    ) -> torch.Tensor:
        return sparse_mla_attention(
            *(q, cache, selected_slots, scale, self.latent_width),
            # A token with fewer keys than top-k has them all, at the front of its row.
            topk_length=tokens.key_counts,
            kv_format=self.kv_format,
            batch_invariant=self.batch_invariant,
        )[0]
