"""The backend of the sparse layers: SGLang's batch and pools, as arguments for the operators."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.runtime_context import get_parallel

from shared_ops import PoolState, positions_to_slots
from shared_ops.models.glm53.layer import POOL, PoolMap, map_pools, select_tokens, selection_width
from shared_ops.models.glm53.warm_up import warm_up_selection, warm_up_streams
from shared_ops.models.sparse.chunks import Chunk, long_chunks
from shared_ops.models.sparse.layer import LatentAttention, TokenMap
from shared_ops.models.sparse.warm_up import warm_up_attention


class PooledBackend(AttentionBackend):
    """Runs on SGLang's own hybrid pool, which accounts for the pooled keys and the open pools."""

    forward_metadata: TokenMap
    pools: PoolMap
    _chunks: list[Chunk]
    plans_padded_extend_rows = True

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        model = runner.model_config
        self.config, self.context_length = model.hf_text_config, model.context_len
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

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if not forward_batch.forward_mode.is_idle():
            self._map_tokens(forward_batch, int(forward_batch.seq_lens_cpu.max()))
        if forward_batch.forward_mode.is_extend() and (counts := forward_batch.extend_seq_lens_cpu):
            mapped, page_size = self.forward_metadata, self.token_to_kv_pool.page_size
            self._chunks = long_chunks(counts, mapped.block_table, page_size, mapped.max_keys)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._map_tokens(forward_batch, self.context_length)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Nothing to allocate: the graph rebuilds the maps from the runner's own buffers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def _map_tokens(self, batch: Any, longest: int) -> None:
        """A graph's padding has row 0 and slot 0, which no request holds, and closes no pool."""
        page_size, rows = self.token_to_kv_pool.page_size, batch.req_pool_indices
        pages = self.req_to_token_pool.req_to_token[:, :longest:page_size][rows] // page_size
        requests = torch.arange(len(batch.positions), dtype=torch.int32, device=pages.device)
        if batch.forward_mode.is_decode():
            key_counts = batch.seq_lens
        else:
            ends = batch.extend_seq_lens.cumsum(0)
            requests = torch.searchsorted(ends, requests, right=True, out_int32=True)
            requests.masked_fill_(requests == len(ends), -1)
            key_counts = batch.positions + 1
        self.forward_metadata = TokenMap(pages, requests, key_counts.int(), longest)
        self.pools = map_pools(self.forward_metadata, batch.out_cache_loc.long())
        self._ring_table = rows.int()[:, None]
        self._chunks = []

    def _rows(self, layer_id: int) -> torch.Tensor:
        """[slots, 1, width]"""
        pool = self.token_to_kv_pool
        return pool.get_key_buffer(layer_id).view(pool.full_kv_pool.store_dtype)

    def _keys(self, layer_id: int) -> torch.Tensor:
        pool = self.token_to_kv_pool
        pages = pool.get_index_k_with_scale_buffer(layer_id)
        return pages.unflatten(1, (pool.page_size // POOL, -1))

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
        page_size = self.token_to_kv_pool.page_size
        return positions_to_slots(positions, pools.block_table, pools.request_ids, page_size)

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
        out = self.attention.attend(q, cache, topk_indices, tokens, layer.scaling, self._chunks)
        return out.flatten(1)

    forward_decode = forward_extend
