"""Compiling GLM-5.3-Flash's kernels at start-up, besides those of `sparse.warm_up_attention`."""

from typing import Any

import torch

from shared_ops import PoolState, mhc_post, positions_to_slots
from shared_ops.models.glm53.layer import (
    POOL,
    map_pools,
    read_streams,
    select_tokens,
    selection_width,
)
from shared_ops.models.sparse.layer import TokenMap

_TOKENS = 2


def warm_up_selection(config: Any, dtype: torch.dtype, page: torch.Tensor) -> None:
    """`page` is a scratch page of the index cache, [1, keys, row]."""
    if not page.is_cuda:
        return
    heads, width = config.index_n_heads, config.index_head_dim
    zeros = page.new_zeros(_TOKENS, dtype=torch.int32)
    pools = map_pools(TokenMap(zeros[None], zeros - 1, zeros, 1), zeros.long() - 1)
    q, weights, k, gates = (
        page.new_zeros((_TOKENS, size), dtype=dtype)
        for size in (heads * width, heads, width, width)
    )
    rings = page.new_zeros((2, 1, POOL, width), dtype=dtype)
    positions = select_tokens(
        *(q, weights, k, gates, page.new_zeros((POOL, width), dtype=torch.float32)),
        cache=page,
        open_pools=PoolState(rings[0], rings[1], zeros[:, None]),
        pools=pools,
        topk=config.index_topk,
        out=zeros.new_empty((_TOKENS, selection_width(config.index_topk))),
    )
    positions_to_slots(positions, pools.block_table, pools.request_ids, POOL * page.shape[1])


def warm_up_streams(config: Any, layer: Any) -> None:
    """`layer` is any decoder layer, with the checkpoint's names for its weights."""
    norm = layer.input_layernorm.weight
    if norm.is_cuda:
        streams = norm.new_zeros((_TOKENS, config.hc_mult, config.hidden_size))
        mixing = layer.hc_attn_fn, layer.hc_attn_scale, layer.hc_attn_base
        x, post, comb = read_streams(streams, mixing, norm, config)
        mhc_post(x, streams, post, comb)
