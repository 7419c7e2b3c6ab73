"""The backend of the sparse layers: SGLang's batch and pools, as arguments for the operators."""

from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from sglang_plugin.sparse_mla.base import TokenMapBackend
from shared_ops import PoolState, positions_to_slots
from shared_ops.models.glm53.layer import POOL, PoolMap, map_pools, select_tokens, selection_width
from shared_ops.models.glm53.warm_up import warm_up_selection, warm_up_streams
from shared_ops.models.sparse.layer import LatentAttention
from shared_ops.models.sparse.warm_up import warm_up_attention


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
        rows, keys = (torch.zeros_like(c[:1]) for c in (self._rows(first), self._keys(first)))
        heads = self.config.num_attention_heads // get_parallel().attn_tp_size
        warm_up_attention(self.config, model.dtype, rows, self.attention, heads)
        warm_up_selection(self.config, model.dtype, keys)
        warm_up_streams(self.config, runner.model.model.layers[first])

    def _map_tokens(self, batch: Any, longest: int) -> None:
        """A graph's padding has row 0 and slot 0, which no request holds, and closes no pool."""
        super()._map_tokens(batch, longest)
        self.pools = map_pools(self.forward_metadata, batch.out_cache_loc.long())
        self._ring_table = batch.req_pool_indices.int()[:, None]

    def _rows(self, layer_id: int) -> torch.Tensor:
        """[slots, 1, width]"""
        pool = self.token_to_kv_pool
        return pool.get_key_buffer(layer_id).view(pool.full_kv_pool.store_dtype)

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

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        *,
        topk_indices: torch.Tensor,
        q_rope: torch.Tensor | None = None,  # these two are empty
        k_rope: torch.Tensor | None = None,
    ) -> torch.Tensor:
        cache, tokens = self._rows(layer.layer_id), self.forward_metadata
        if save_kv_cache:
            self.attention.write(k[:, 0], k[:, 0, :0], cache, forward_batch.out_cache_loc)
        out = self.attention.attend(q, cache, topk_indices, tokens, layer.scaling, self.chunks)
        return out.flatten(1)

    forward_decode = forward_extend
