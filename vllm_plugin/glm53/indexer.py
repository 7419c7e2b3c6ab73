"""The indexer layer: vLLM's weights and cache allocation, twinhull's operators."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CacheConfig, VllmConfig
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import LayerNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.sparse_attn_indexer import (
    fuse_indexer_wk_weights_proj,
    init_indexer_wk_weights_proj,
)

from shared_ops import PoolState
from shared_ops.formats.index_page import SCALE_BYTES
from shared_ops.models.glm53.layer import POOL, add_pooling_weights, select_tokens
from shared_ops.models.sparse.config import INNER_NORM_EPS
from shared_ops.models.sparse.layer import selection_scratch_bytes
from vllm_plugin.glm53.caches import OpenPoolCache, PooledKeyCache


class PooledIndexer(nn.Module):
    """Takes the arguments of vLLM's `Indexer` for this model, which needs DeepGEMM and sm89."""

    wk_weights_proj: nn.Module  # `wk` and `weights_proj` of the checkpoint, as one product
    index_kpool_compress_gate: nn.Parameter
    index_kpool_compress_ape: nn.Parameter

    def __init__(
        self,
        vllm_config: VllmConfig,
        config: Any,
        hidden_size: int,
        q_lora_rank: int,
        quant_config: Any,
        cache_config: CacheConfig,
        topk_indices_buffer: torch.Tensor,
        prefix: str = "",
    ) -> None:
        super().__init__()
        self.topk_tokens = config.index_topk
        self.n_head = config.index_n_heads
        self.head_dim = config.index_head_dim
        self.most_pools = vllm_config.model_config.max_model_len // POOL
        self.topk_indices_buffer = topk_indices_buffer
        self.wq_b = ReplicatedLinear(
            q_lora_rank,
            self.n_head * self.head_dim,
            bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.wq_b",
        )
        init_indexer_wk_weights_proj(self, hidden_size, vllm_config.quant_config, prefix)
        self.k_norm = LayerNorm(self.head_dim, eps=INNER_NORM_EPS, dtype=torch.float32)
        add_pooling_weights(self, config)
        common = {"cache_config": cache_config, "index_kpool": POOL}
        self.k_cache = PooledKeyCache(
            head_dim=self.head_dim + SCALE_BYTES,
            dtype=torch.uint8,
            prefix=f"{prefix}.k_cache",
            **common,
        )
        self.tail_cache = OpenPoolCache(
            head_dim=self.head_dim,
            dtype=vllm_config.model_config.dtype,
            prefix=f"{prefix}.tail_cache",
            **common,
        )

    def process_weights_after_loading(self) -> None:
        fuse_indexer_wk_weights_proj(self)

    def forward(
        self,
        hidden_states: torch.Tensor,
        q_latent: torch.Tensor,
        positions: torch.Tensor,
        rotary_emb: nn.Module,
    ) -> None:
        k, weights = self.wk_weights_proj(hidden_states)[0].split([self.head_dim, self.n_head], -1)
        gates = F.linear(hidden_states, self.index_kpool_compress_gate)
        self._select(self.wq_b(q_latent)[0], weights, self.k_norm(k), gates)

    @eager_break_during_capture
    def _select(
        self, q: torch.Tensor, weights: torch.Tensor, k: torch.Tensor, gates: torch.Tensor
    ) -> None:
        """Reads the step's metadata, so it stays outside piecewise graphs."""
        pools, _, cache, _ = get_attention_context(self.k_cache.prefix)
        if pools is None:  # show vLLM's memory profiler a full batch's scores and fp8 queries
            scores = selection_scratch_bytes(len(q), self.most_pools)
            q.new_empty(scores + q.numel(), dtype=torch.uint8)
            return
        requests, _, rings, _ = get_attention_context(self.tail_cache.prefix)
        rows = slice(len(pools.positions))
        select_tokens(
            *(q[rows], weights[rows], k[rows], gates[rows], self.index_kpool_compress_ape),
            cache=cache,
            open_pools=PoolState(rings[:, 0], rings[:, 1], requests.blocks),
            pools=pools,
            topk=self.topk_tokens,
            out=self.topk_indices_buffer[rows],
        )
