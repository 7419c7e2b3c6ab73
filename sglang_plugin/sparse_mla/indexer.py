"""The indexer layer: the checkpoint's projections, in front of our key cache and top-k."""

from functools import partial
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.layernorm import LayerNorm
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.rotary_embedding import get_rope_wrapper
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_device, get_parallel
from torch import nn

from shared_ops.models.sparse.config import INNER_NORM_EPS
from shared_ops.models.sparse.layer import SPLIT_MIN_TOKENS, IndexGlue, select_keys
from shared_ops.models.sparse.ranks import Ranks


def stock_rotates(config: Any) -> bool:
    """Whether SGLang's own indexer on CUDA rotates its keys, as pages shared with it must be."""
    is_interleaved = getattr(config, "indexer_rope_interleave", False)
    is_fused_without = is_interleaved and not envs.SGLANG_DISABLE_DSA_INDEXER_FUSION.get()
    return bool(getattr(config, "index_apply_hadamard", True)) and not is_fused_without


class IndexerWeights(nn.Module):
    """The projections and the key norm, under the names that SGLang's indexers give them."""

    def __init__(
        self,
        *,
        hidden_size: int,
        q_lora_rank: int,
        index_n_heads: int,
        index_head_dim: int,
        config: Any,
        quant_config: Any,
        prefix: str,
        **for_stock_kernels: Any,
    ) -> None:
        super().__init__()

        def linear(name: str, inputs: int, outputs: int, quantization: Any) -> nn.Module:
            return ReplicatedLinear(
                inputs, outputs, bias=False, quant_config=quantization, prefix=f"{prefix}.{name}"
            )

        key_quantization = None if getattr(config, "index_wk_unquantized", False) else quant_config
        self.wq_b = linear("wq_b", q_lora_rank, index_n_heads * index_head_dim, quant_config)
        self.wk = linear("wk", hidden_size, index_head_dim, key_quantization)
        self.weights_proj = linear("weights_proj", hidden_size, index_n_heads, None)
        self.k_norm = LayerNorm(index_head_dim, eps=INNER_NORM_EPS, dtype=torch.float32)

    def project(self, x: torch.Tensor, q_lora: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The queries, the keys before their norm, and the heads' weights."""
        return self.wq_b(q_lora)[0], self.wk(x)[0], self.weights_proj(x)[0]


class TwinhullIndexer(IndexerWeights):
    """Takes the arguments and parameter names of SGLang's `Indexer`.

    It leaves out that class's constant score scales, which do not change the order of the scores.
    """

    def __init__(
        self,
        *,
        rope_head_dim: int,
        index_topk: int,
        max_position_embeddings: int,
        rope_theta: float,
        rope_scaling: dict[str, Any] | None,
        is_neox_style: bool,
        config: Any,
        **of_the_weights: Any,
    ) -> None:
        super().__init__(config=config, **of_the_weights)
        self.index_topk = index_topk
        self.rotary_emb = get_rope_wrapper(
            rope_head_dim,
            rotary_dim=rope_head_dim,
            max_position=max_position_embeddings,
            base=rope_theta,
            rope_scaling=rope_scaling,
            is_neox_style=is_neox_style,
            device=get_device().device,
        )
        self.glue = IndexGlue(self.k_norm, self.rotary_emb, stock_rotates(config))

    def forward(
        self,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        layer_id: int,
        return_indices: bool = True,
    ) -> torch.Tensor:
        """Caches this batch's keys. Returns int32 [tokens, top-k] cache slots, padded with -1."""
        if forward_batch.forward_mode.is_idle():
            return x.new_full((len(x), self.index_topk), -1, dtype=torch.int32)
        q, k, weights = self.project(x, q_lora)
        backend = get_attn_backend()
        cache, slots = backend.index_cache(layer_id), forward_batch.out_cache_loc
        return select_keys(
            *self.glue(q, k, weights, positions, cache, slots),
            *(cache, backend.token_map(len(x))),
            topk=self.index_topk,
            as_slots=True,
            split_among=_prefill_ranks(forward_batch),
            split_min_tokens=SPLIT_MIN_TOKENS,
        )


def _prefill_ranks(batch: Any) -> Ranks | None:
    """Those that hold this batch. A step that a graph may replay is not shared out."""
    group = get_parallel().attn_tp_group
    if group.world_size == 1 or not batch.forward_mode.is_extend_without_speculative():
        return None
    return Ranks(group.rank_in_group, group.world_size, partial(group.all_gather, dim=0))
