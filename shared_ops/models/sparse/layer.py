"""The steps of a sparse attention layer that both engines run, in their order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shared_ops import (
    indexer_topk,
    prepare_index_inputs,
    prepare_latent_inputs,
    sparse_mla_attention,
)
from shared_ops.models.sparse.chunks import Chunk, attend_in_parts, worth_decoding
from shared_ops.models.sparse.config import INNER_NORM_EPS
from shared_ops.models.sparse.ranks import Ranks, fill_in_turns, keep_the_groups_best
from shared_ops.runtime.arithmetic import round_up

_KEYS_GRANULE = 1024
SPLIT_MIN_TOKENS = 1024  # as in vLLM's own split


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


@dataclass(frozen=True)
class IndexGlue:
    """All between an indexer's three projections and `select_keys`.

    The model also scales the heads' weights by positive constants, which changes no selection.
    """

    norm: Any  # the engine's modules, of which only the tensors are used
    rope: Any
    rotates: bool = False  # the Hadamard rotation of q and k, before they are rounded

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        weights: torch.Tensor,
        positions: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Caches the keys at `slots`. Gives the e4m3 queries and their weights."""
        return prepare_index_inputs(
            *(q.unflatten(-1, (-1, k.shape[-1])), k, weights, positions),
            rope=self.rope.cos_sin_cache.chunk(2, -1),
            norm=(self.norm.weight, self.norm.bias),
            cache=cache,
            slots=slots,
            norm_eps=INNER_NORM_EPS,
            interleaved=not self.rope.is_neox_style,
            hadamard=self.rotates,
        )


def selection_scratch_bytes(tokens: int, keys: int) -> int:
    """The most that `indexer_topk` allocates, for an engine's memory profiler.

    Beside a token's scores, top-k keeps up to twice as many candidates.
    """
    return min(512 * 2**20, 4 * tokens * (4 * keys + 2048))


def select_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    tokens: TokenMap,
    topk: int,
    *,
    as_slots: bool = False,
    out: torch.Tensor | None = None,
    split_among: Ranks | None = None,
    split_min_tokens: int = SPLIT_MIN_TOKENS,
) -> torch.Tensor:
    """Each token's top-k, once the batch's own keys are in `cache`.

    The ranks of `split_among` each hold every key. They share the tokens of a long batch, unless
    its requests are so short that there is little to score. All must agree on `tokens.max_keys`.
    """
    if split_among is None or len(q) < split_min_tokens or tokens.max_keys <= 2 * topk:
        return _topk(q, weights, cache, tokens, topk, as_slots=as_slots, out=out)

    def select(rows: slice, target: torch.Tensor) -> None:
        per_token = q, weights, tokens.request_ids, tokens.key_counts
        queries, head_weights, request_ids, key_counts = (x[rows].clone() for x in per_token)
        own = TokenMap(tokens.block_table, request_ids, key_counts, tokens.max_keys)
        _topk(queries, head_weights, cache, own, topk, as_slots=as_slots, out=target)

    out = q.new_empty((len(q), topk), dtype=torch.int32) if out is None else out
    fill_in_turns(split_among, select, out)
    return out


def select_own_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    tokens: TokenMap,
    ranks: Ranks,
    out: torch.Tensor,
) -> None:
    """`select_keys` where each of `ranks` caches a share of a request's keys.

    `tokens` describes this rank's share, and `out` receives its part of the top-k.
    """
    scores = weights.new_empty(out.shape)
    _topk(q, weights, cache, tokens, out.shape[1], out=out, scores=scores)
    keep_the_groups_best(ranks, out, scores)


def _topk(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    tokens: TokenMap,
    topk: int,
    **options: Any,
) -> torch.Tensor:
    return indexer_topk(
        *(q, weights, cache, tokens.block_table, tokens.request_ids, tokens.key_counts, topk),
        # Rounded, so that one decode step replays the call of the step before.
        max_keys=round_up(tokens.max_keys, _KEYS_GRANULE),
        **options,
    )


@dataclass(frozen=True)
class LatentAttention:
    """A layer's attention over its cache of latent rows."""

    latent_width: int
    kv_format: str
    batch_invariant: bool = False

    @property
    def decodes_chunks(self) -> bool:
        """Decoded rows take another kernel, so a token's bits would depend on its chunk."""
        return self.kv_format != "plain" and not self.batch_invariant

    def prepare(
        self,
        layer: Any,
        q: torch.Tensor,
        key_weights: torch.Tensor,
        rows: torch.Tensor,
        positions: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """All between the projections and `attend`: caches the rows, and gives the queries.

        `layer` is the engine's module, which has the rows' norm and the rope, if any.
        """
        norm, rope = layer.kv_a_layernorm, layer.rotary_emb
        return prepare_latent_inputs(
            *(q, key_weights, rows, positions, rope and rope.cos_sin_cache.chunk(2, -1)),
            *(cache, slots),
            norm_weight=norm.weight.to(q.device),  # in a warm-up, it may be offloaded
            norm_eps=norm.variance_epsilon,
            kv_format=self.kv_format,
            out=out,
        )

    def attend(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        selected_slots: torch.Tensor,
        tokens: TokenMap,
        scale: float,
        chunks: Sequence[Chunk] = (),
    ) -> torch.Tensor:
        if self.decodes_chunks and (chunks := worth_decoding(chunks, q, selected_slots.shape[1])):
            operands = q, cache, selected_slots, tokens.key_counts
            return attend_in_parts(*operands, scale, self.latent_width, self.kv_format, chunks)
        # A token with fewer keys than top-k has them all, at the front of its row.
        return self._attend(q, cache, selected_slots, tokens.key_counts, scale)[0]

    def attend_share(
        self, q: torch.Tensor, cache: torch.Tensor, selected_slots: torch.Tensor, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Over one rank's share of the selection, with −1 anywhere, but fastest at a row's end.

        Also gives the natural log-sum-exp, which is −inf for a token with nothing on this rank.
        """
        ends = torch.arange(1, selected_slots.shape[1] + 1, dtype=torch.int32, device=q.device)
        lengths = ends.where(selected_slots >= 0, 0).amax(1)
        out, _, lse = self._attend(q, cache, selected_slots, lengths, scale)
        return out, lse.masked_fill_(lengths[:, None] == 0, -torch.inf)

    def _attend(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        selected_slots: torch.Tensor,
        lengths: torch.Tensor,
        scale: float,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return sparse_mla_attention(
            *(q, cache, selected_slots, scale, self.latent_width),
            topk_length=lengths,
            kv_format=self.kv_format,
            batch_invariant=self.batch_invariant,
        )
