"""The indexer layer: vLLM's weights and cache allocation, twinhull's operators."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.attention import get_attention_context

from shared_ops import PoolState, positions_to_slots
from shared_ops.formats.index_page import SCALE_BYTES
from shared_ops.models.glm53.layer import POOL, add_pooling_weights, select_tokens
from shared_ops.models.sparse.layer import selection_scratch_bytes
from vllm_plugin.glm53.caches import OpenPoolCache, PooledKeyCache
from vllm_plugin.sparse_mla.indexer import IndexerWeights


class PooledIndexer(IndexerWeights):
    index_kpool_compress_gate: nn.Parameter
    index_kpool_compress_ape: nn.Parameter

    def add_caches(self, vllm_config: VllmConfig, config: Any, prefix: str) -> None:
        add_pooling_weights(self, config)
        common = {"cache_config": vllm_config.cache_config, "index_kpool": POOL}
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

    def project_keys(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        k, weights = super().project_keys(hidden_states)
        return weights, self.k_norm(k), F.linear(hidden_states, self.index_kpool_compress_gate)

    def forward(
        self, q_latent: torch.Tensor, keys: tuple[torch.Tensor, ...], positions: torch.Tensor
    ) -> None:
        self._select(self.wq_b(q_latent)[0], *keys)

    @eager_break_during_capture
    def _select(
        self, q: torch.Tensor, weights: torch.Tensor, k: torch.Tensor, gates: torch.Tensor
    ) -> None:
        """Reads the step's metadata, so it stays outside piecewise graphs."""
        pools, _, cache, _ = get_attention_context(self.k_cache.prefix)
        if pools is None:  # show vLLM's memory profiler a full batch's scores and fp8 queries
            scores = selection_scratch_bytes(len(q), self.max_model_len // POOL)
            q.new_empty(scores + q.numel(), dtype=torch.uint8)
            return
        requests, _, rings, _ = get_attention_context(self.tail_cache.prefix)
        rows = slice(len(pools.positions))
        out = select_tokens(
            *(q[rows], weights[rows], k[rows], gates[rows], self.index_kpool_compress_ape),
            cache=cache,
            open_pools=PoolState(rings[:, 0], rings[:, 1], requests.blocks),
            pools=pools,
            topk=self.topk_tokens,
            out=self.topk_indices_buffer[rows],
        )
        batch, _, latents, _ = get_attention_context(self.attention_name)
        positions_to_slots(out, batch.block_table, batch.request_ids, latents.shape[1], out=out)
