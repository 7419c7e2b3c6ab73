"""The steps of GLM-5.3-Flash's layers that both engines run, in their order."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shared_ops import (
    PoolState,
    gated_pool,
    mhc_pre,
    pools_to_tokens,
    quantize_index_queries,
    write_index_cache,
)
from shared_ops.dense.recurrent import causal_conv, channel_delta_rule
from shared_ops.jet import SequenceBatch
from shared_ops.models.sparse.layer import TokenMap, select_keys
from shared_ops.runtime.arithmetic import cdiv, round_up

POOL = 4  # tokens to an index key
_COLUMN_MULTIPLE = 128  # as vLLM pads a selection


def selection_width(topk: int) -> int:
    """Room for the tokens of the best pools and of the open one."""
    return round_up(topk + POOL - 1, _COLUMN_MULTIPLE)


@dataclass
class PoolMap(TokenMap):
    """A batch's `TokenMap` with pools for keys. A step builds it once, for all its layers."""

    positions: torch.Tensor  # int32 [tokens]
    slots: torch.Tensor  # [tokens]: where the key goes of a pool that the token closes, else -1


def map_pools(tokens: TokenMap, slots: torch.Tensor) -> PoolMap:
    """`slots` are the tokens' own. Their pages hold whole pools, as do those of the index."""
    return PoolMap(
        *(tokens.block_table, tokens.request_ids),
        key_counts=tokens.key_counts // POOL,
        max_keys=cdiv(tokens.max_keys, POOL),
        positions=tokens.key_counts - 1,
        slots=torch.where(slots % POOL == POOL - 1, slots // POOL, -1),
    )


def select_tokens(
    q: torch.Tensor,
    weights: torch.Tensor,
    k: torch.Tensor,
    gates: torch.Tensor,
    position_bias: torch.Tensor,
    *,
    cache: torch.Tensor,
    open_pools: PoolState,
    pools: PoolMap,
    topk: int,
    out: torch.Tensor,
) -> torch.Tensor:
    """Caches the key of each pool that the batch closes. Gives the positions that a token sees.

    Takes the indexer's projections, with k normed. A row of `out` is filled from its front, so a
    token's key count bounds its length.
    """
    keys = gated_pool(
        *(k, gates, position_bias, open_pools, pools.positions, pools.request_ids),
        out_dtype=torch.float32,  # they are rounded once, to fp8
    )
    operands = quantize_index_queries(q.unflatten(-1, (-1, k.shape[-1])), weights)
    write_index_cache(keys, cache, pools.slots)
    best = select_keys(*operands, cache, pools, topk // POOL)
    return pools_to_tokens(best, pools.positions, POOL, out=out)


def add_pooling_weights(indexer: nn.Module, config: Any) -> None:
    """Under the checkpoint's names, which are not those of a linear layer."""
    width = config.index_head_dim
    indexer.index_kpool_compress_gate = _parameter(width, config.hidden_size)
    indexer.index_kpool_compress_ape = _parameter(POOL, width, dtype=torch.float32)


def _parameter(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


def read_streams(
    streams: torch.Tensor, mixing: tuple[torch.Tensor, ...], norm: torch.Tensor | None, config: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`mhc_pre` with a sublayer's `fn`, `scale` and `base`, and the weight of its norm."""
    return mhc_pre(
        *(streams, *mixing),
        norm_weight=norm,
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        iterations=config.hc_sinkhorn_iters,
    )


@dataclass(frozen=True)
class LinearAttention:
    """A linear layer between its projections and its gated norm, in plain PyTorch.

    On a GPU each engine's own kernels do this.
    """

    taps: torch.Tensor  # [channels of q, k and v, (1,) taps]
    a_log: torch.Tensor
    dt_bias: torch.Tensor
    lower_bound: float

    def __call__(
        self,
        qkv: torch.Tensor,
        decay: torch.Tensor,
        beta: torch.Tensor,
        windows: torch.Tensor,
        states: torch.Tensor,
        batch: SequenceBatch,
    ) -> torch.Tensor:
        """Takes raw projections, and pools [slots, channels, taps − 1] and [slots, heads, v, k]."""
        by_head = (len(qkv), states.shape[1], -1)
        convolved = causal_conv(qkv, self.taps.flatten(1), windows, batch)
        q, k, v = (part.reshape(by_head) for part in convolved.chunk(3, -1))
        decay = (decay.reshape(len(qkv), -1).float() + self.dt_bias).view(by_head)
        g = self.lower_bound * torch.sigmoid(self.a_log.exp().view(-1, 1) * decay)
        return channel_delta_rule(q, k, v, g, beta.float().sigmoid(), states, batch)
