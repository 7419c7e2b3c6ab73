"""Compiling a sparse model's kernels at start-up, whether or not the engine's warm-up gets there.

One call of each step compiles every variant: no kernel is specialised on a batch's sizes.
"""

from typing import Any

import torch

from shared_ops import positions_to_slots
from shared_ops.models.sparse.chunks import Chunk, attend_in_parts
from shared_ops.models.sparse.layer import (
    IndexGlue,
    LatentAttention,
    TokenMap,
    select_keys,
    select_own_keys,
)
from shared_ops.models.sparse.ranks import Ranks
from shared_ops.runtime.dispatch import kernel_refusal

_TOKENS = 2


def warm_up_indexer(
    config: Any,
    dtype: torch.dtype,
    page: torch.Tensor,
    glue: IndexGlue,
    key_ranks: Ranks | None = None,
) -> None:
    """`page` is a scratch page of the index cache, [1, page size, row].

    `key_ranks` are those of `select_own_keys`, if the engine calls that. None of them is contacted.
    """
    if not _compiles(page.device):
        return
    tokens, slots = _batch(page.device)
    heads, dim = config.index_n_heads, config.index_head_dim
    q, k, weights = (page.new_zeros((_TOKENS, n), dtype=dtype) for n in (heads * dim, dim, heads))
    operands = *glue(q, k, weights, slots, page, slots), page, tokens
    topk = select_keys(*operands, config.index_topk, as_slots=True)
    if key_ranks:
        alone = key_ranks._replace(all_gather=lambda rows: rows.repeat(key_ranks.size, 1))
        select_own_keys(*operands, alone, topk)
    positions_to_slots(topk, tokens.block_table, tokens.request_ids, page.shape[1])


def warm_up_latent_inputs(
    layer: Any, key_weights: torch.Tensor, page: torch.Tensor, attention: LatentAttention
) -> None:
    """With the strides of a real step, on which the kernel is specialised. No row is written."""
    if not _compiles(page.device):
        return
    _, first = _batch(page.device)
    width = layer.kv_lora_rank + layer.qk_rope_head_dim
    q = key_weights.new_zeros((_TOKENS, len(key_weights), layer.qk_head_dim))
    rows = key_weights.new_zeros((_TOKENS, layer.q_lora_rank + width))[:, -width:]
    attention.prepare(layer, q, key_weights, rows, first, page, first - 1)


def warm_up_attention(
    config: Any, dtype: torch.dtype, page: torch.Tensor, attention: LatentAttention, heads: int
) -> None:
    """`page` is a scratch page of the latent cache, and `heads` are this rank's."""
    if not _compiles(page.device):
        return
    tokens, slots = _batch(page.device)
    q = page.new_zeros((_TOKENS, heads, config.kv_lora_rank + config.qk_rope_head_dim), dtype=dtype)
    selected = page.new_zeros((_TOKENS, config.index_topk), dtype=torch.int32)
    attention.attend(q, page, selected, tokens, 1.0)
    if attention.decodes_chunks:
        operands, chunks = (q, page, selected, tokens.key_counts), [Chunk(slice(0, _TOKENS), slots)]
        attend_in_parts(*operands, 1.0, attention.latent_width, attention.kv_format, chunks)


def _compiles(device: torch.device) -> bool:
    return device.type == "cuda" and not kernel_refusal(device)


def _batch(device: torch.device) -> tuple[TokenMap, torch.Tensor]:
    zeros = torch.zeros(_TOKENS, dtype=torch.int32, device=device)
    return TokenMap(zeros[None], zeros, zeros + 1, 1), zeros.long()
