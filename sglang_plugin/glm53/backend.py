"""The backend of the sparse layers: SGLang's batch and pools, as arguments for the operators."""

from typing import Any

import torch

from sglang_plugin.sparse_mla.base import TokenMapBackend
from shared_ops import PoolState, positions_to_slots
from shared_ops.models.glm53.layer import POOL, PoolMap, map_pools, select_tokens, selection_width
from shared_ops.models.glm53.warm_up import warm_up_selection, warm_up_streams
from shared_ops.models.sparse.layer import LatentAttention


class PooledBackend(TokenMapBackend):
    """Runs on SGLang's own hybrid pool, which accounts for the pooled keys and the open pools."""

    pools: PoolMap

    def __init__(self, runner: Any) -> None:
        pool, model = runner.token_to_kv_pool, runner.model_config
        super().__init__(runner, pool.page_size)
        self.config = model.hf_text_config
        kv_format = "fp8_nope" if pool.dsa_kv_cache_store_fp8 else "plain"
        self.attention = LatentAttention(self.config.kv_lora_rank, kv_format)
        # SGLang's are bf16 for any model, which would round what a float32 model carries over.
        self._rings = {
            layer: [ring.to(model.dtype) for ring in pool.get_compress_tail_buffers(layer)]
            for layer in pool.full_attention_layer_id_mapping
        }
        first = min(self._rings)
        self._warm_up_rows(runner)
        warm_up_selection(self.config, model.dtype, torch.zeros_like(self._keys(first)[:1]))
        warm_up_streams(self.config, runner.model.model.layers[first])

    def _map_tokens(self, batch: Any, longest: int) -> None:
        """A graph's padding has row 0 and slot 0, which no request holds, and closes no pool."""
        super()._map_tokens(batch, longest)
        self.pools = map_pools(self.forward_metadata, batch.out_cache_loc.long())
        self._ring_table = batch.req_pool_indices.int()[:, None]

    def _keys(self, layer_id: int) -> torch.Tensor:
        pages = self.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id)
        return pages.unflatten(1, (self.page_size // POOL, -1))

    def select(self, layer_id: int, q: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
        """`select_tokens`, as slots of the layer's rows."""
        pools, topk = self.pools, self.config.index_topk
        keys, gates = self._rings[layer_id]
        positions = select_tokens(
            *(q, *operands),
            cache=self._keys(layer_id),
            open_pools=PoolState(keys, gates, self._ring_table),
            pools=pools,
            topk=topk,
            out=q.new_empty((len(q), selection_width(topk)), dtype=torch.int32),
        )
        return positions_to_slots(positions, pools.block_table, pools.request_ids, self.page_size)
