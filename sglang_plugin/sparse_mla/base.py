"""What the families' attention backends share: SGLang's graph hooks, and the map of a batch."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.runtime_context import get_parallel, get_spec

from sglang_plugin.sparse_mla.layer import sparse_layers
from shared_ops.models.sparse.chunks import Chunk, long_chunks
from shared_ops.models.sparse.layer import LatentAttention, TokenMap
from shared_ops.models.sparse.warm_up import warm_up_attention, warm_up_latent_inputs


class MappingBackend(AttentionBackend):
    """Maps each batch with device operators alone, so that a CUDA graph can hold the mapping."""

    def __init__(self, runner: Any, page_size: int) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.context_length = runner.model_config.context_len
        self.page_size = page_size

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if not forward_batch.forward_mode.is_idle():
            self._map_tokens(forward_batch, int(forward_batch.seq_lens_cpu.max()))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._map_tokens(forward_batch, self.context_length)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Nothing to allocate: the graph rebuilds the map from the runner's own buffers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def _map_tokens(self, batch: Any, longest: int) -> None:
        """Sets `forward_metadata`. No request of the batch has over `longest` tokens."""
        raise NotImplementedError

    def _page_starts(self, requests: torch.Tensor, length: int) -> torch.Tensor:
        """[requests, pages]: the first slot of each page of `length` tokens."""
        return self.req_to_token_pool.req_to_token[:, : length : self.page_size][requests]


def token_requests(batch: Any) -> torch.Tensor:
    """int32 [tokens] of a decode or an extend batch, with -1 past the last request's."""
    tokens = torch.arange(len(batch.positions), dtype=torch.int32, device=batch.positions.device)
    if batch.forward_mode.is_decode():
        return tokens
    ends = batch.extend_seq_lens.cumsum(0)
    requests = torch.searchsorted(ends, tokens, right=True, out_int32=True)
    return requests.masked_fill_(requests == len(ends), -1)


class TokenMapBackend(MappingBackend):
    """For the families whose every token has a row."""

    attention: LatentAttention
    forward_metadata: TokenMap
    chunks: list[Chunk]
    plans_padded_extend_rows = True
    drafted = 0  # how many tokens of a decode step's requests lie past their `seq_lens`

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        is_prefill = forward_batch.forward_mode.is_extend_without_speculative()
        if is_prefill and (counts := forward_batch.extend_seq_lens_cpu):
            mapped = self.forward_metadata
            self.chunks = long_chunks(counts, mapped.block_table, self.page_size, mapped.max_keys)

    def _map_tokens(self, batch: Any, longest: int) -> None:
        drafted, lengths = self.drafted, batch.seq_lens
        if batch.forward_mode.is_target_verify():
            drafted = get_spec().speculative_num_draft_tokens
            tokens = torch.arange(len(lengths) * drafted, dtype=torch.int32, device=lengths.device)
            requests = tokens // drafted
            key_counts = (lengths[:, None] + tokens[:drafted] + 1).flatten()
        elif batch.forward_mode.is_decode():
            requests, key_counts = token_requests(batch), lengths + drafted if drafted else lengths
        else:
            requests, key_counts = token_requests(batch), batch.positions + 1
        max_keys = longest + drafted
        block_table = self._page_starts(batch.req_pool_indices, max_keys) // self.page_size
        self.forward_metadata = TokenMap(block_table, requests, key_counts.int(), max_keys)
        self.chunks = []

    def token_map(self, count: int) -> TokenMap:
        """For `count` tokens: SGLang may pad a draft's batch after it has been mapped."""
        mapped = self.forward_metadata
        if missing := count - len(mapped.request_ids):
            self.forward_metadata = replace(
                mapped,
                request_ids=F.pad(mapped.request_ids, (0, missing), value=-1),
                key_counts=F.pad(mapped.key_counts, (0, missing)),
            )
        return self.forward_metadata

    def latent_cache(self, layer_id: int) -> torch.Tensor:
        """[slots, 1, width]. The pool's getters wait for a layer that HiCache is loading."""
        pool = self.token_to_kv_pool
        return pool.get_key_buffer(layer_id).view(getattr(pool, "full_kv_pool", pool).store_dtype)

    def own_slots(self, batch: Any) -> torch.Tensor:
        """Where this rank caches the batch's rows."""
        return batch.out_cache_loc

    def forward_extend(
        self,
        q: torch.Tensor,
        k: None,
        v: None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        *,
        topk_indices: torch.Tensor,
        **rope_parts: None,
    ) -> Any:
        """Takes what `queries_and_selection` gave, which has cached the rows."""
        return self._attend(q, self.latent_cache(layer.layer_id), topk_indices, layer)

    forward_decode = forward_extend

    def _attend(
        self, q: torch.Tensor, cache: torch.Tensor, selection: torch.Tensor, layer: Any
    ) -> Any:
        tokens = self.token_map(len(q))
        if missing := len(q) - len(selection):  # a draft step's, from an earlier step's batch
            selection = F.pad(selection, (0, 0, 0, missing), value=-1)
        out = self.attention.attend(q, cache, selection, tokens, layer.scaling, self.chunks)
        return out.flatten(1)

    def _warm_up_rows(self, runner: Any) -> None:
        model, layer = runner.model_config, sparse_layers(runner.model)[0]
        ranks = layer.dcp_size  # those that share the rows each attend with the heads of all
        page = torch.zeros_like(self.latent_cache(layer.layer_id)[:1])
        warm_up_latent_inputs(layer, layer.w_kc, page, self.attention)
        if get_parallel().dcp_replicate_q_proj:  # SGLang gathers those weights later
            warm_up_latent_inputs(layer, layer.w_kc.repeat(ranks, 1, 1), page, self.attention)
        heads = ranks * layer.num_local_heads
        warm_up_attention(model.hf_text_config, model.dtype, page, self.attention, heads)
