"""The attention backend: SGLang's batch and pools, as arguments for the sparse MLA operators."""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

from shared_ops import sparse_mla_attention, write_mla_cache


class TokenMap(NamedTuple):
    """Where each token of a batch finds its keys."""

    block_table: torch.Tensor  # int32 [requests, pages]
    request_ids: torch.Tensor  # int32 [tokens]; -1 for padding
    key_counts: torch.Tensor  # int32 [tokens]
    max_keys: int


class SparseMlaBackend(AttentionBackend):
    """Runs on SGLang's own DSA pool, which accounts for the index keys and moves them."""

    forward_metadata: TokenMap

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.kv_format = "fp8_ds_mla" if pool.dsa_kv_cache_store_fp8 else "plain"
        self.context_length = runner.model_config.context_len

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if not forward_batch.forward_mode.is_idle():
            self._map_tokens(forward_batch, int(forward_batch.seq_lens_cpu.max()))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._map_tokens(forward_batch, self.context_length)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Nothing to allocate: the graph rebuilds the token map from the runner's own buffers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def _map_tokens(self, batch: Any, max_keys: int) -> None:
        page_size = self.token_to_kv_pool.page_size
        page_starts = self.req_to_token_pool.req_to_token[:, :max_keys:page_size]
        block_table = page_starts[batch.req_pool_indices] // page_size
        tokens = torch.arange(len(batch.positions), dtype=torch.int32, device=block_table.device)
        if batch.forward_mode.is_decode():
            request_ids, key_counts = tokens, batch.seq_lens
        else:
            ends = batch.extend_seq_lens.cumsum(0)
            request_ids = torch.searchsorted(ends, tokens, right=True, out_int32=True)
            request_ids.masked_fill_(request_ids == len(ends), -1)
            key_counts = batch.positions + 1
        self.forward_metadata = TokenMap(block_table, request_ids, key_counts.int(), max_keys)

    def index_cache(self, layer_id: int) -> torch.Tensor:
        pool = self.token_to_kv_pool
        return pool.get_index_k_with_scale_buffer(layer_id).unflatten(1, (pool.page_size, -1))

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
    ) -> torch.Tensor:
        pool = self.token_to_kv_pool
        cache = pool.get_key_buffer(layer.layer_id).view(pool.store_dtype)  # [slots, 1, width]
        if save_kv_cache:
            latent, rope = k[:, 0].split([pool.kv_lora_rank, pool.qk_rope_head_dim], dim=-1)
            slots = forward_batch.out_cache_loc
            write_mla_cache(latent, rope, cache, slots, kv_format=self.kv_format)
        out, _, _ = sparse_mla_attention(
            q, cache, topk_indices, layer.scaling, layer.v_head_dim, kv_format=self.kv_format
        )
        return out.flatten(1)

    forward_decode = forward_extend
