"""The attention backend: SGLang's batch and its V4 pool, as the shared layers' `Caches`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sglang_plugin.sparse_mla.base import MappingBackend, token_requests
from shared_ops import PoolState
from shared_ops.models.sparse.chunks import long_requests
from shared_ops.models.v4.caches import Caches, Pages, Pooled
from shared_ops.runtime.dispatch import kernel_refusal


class Step(NamedTuple):
    """A batch. Each table is int32, with a row for each request."""

    request_ids: torch.Tensor  # int32 [tokens]; -1 for padding
    max_length: int
    pages: torch.Tensor  # of entries and index keys, one for each 256 positions
    window_pages: torch.Tensor  # of rows, which SGLang frees as they leave the window
    request_slots: torch.Tensor  # one column
    long_chunks: Sequence[slice] = ()


class V4Backend(MappingBackend):
    """Holds each step's tables. The model's layers attend by themselves, on `caches`."""

    forward_metadata: Step

    def __init__(self, runner: Any) -> None:
        super().__init__(runner, runner.token_to_kv_pool.page_size)
        device = self.req_to_token_pool.req_to_token.device
        if device.type == "cuda" and not kernel_refusal(device):
            self.warm_up(runner.model)

    @torch.no_grad()
    def warm_up(self, model: Any) -> None:
        """Compiles the attention's kernels, on a batch of padding."""
        padding = self.req_to_token_pool.req_to_token.new_full((2,), -1)
        self._set_step(torch.zeros_like(padding), padding, self.context_length)
        for layer in model.layers.values():
            layer.attn.warm_up(self.caches(layer.attn.layer_id))

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        is_prefill = forward_batch.forward_mode.is_extend_without_speculative()
        if is_prefill and (counts := forward_batch.extend_seq_lens_cpu):
            chunks = [*long_requests(counts).values()]
            self.forward_metadata = self.forward_metadata._replace(long_chunks=chunks)

    def _map_tokens(self, batch: Any, longest: int) -> None:
        # SGLang gives slot 0 to padding, whose request slot may be a running request's.
        requests = token_requests(batch).masked_fill_(batch.out_cache_loc == 0, -1)
        self._set_step(batch.req_pool_indices, requests, longest)

    def _set_step(self, requests: torch.Tensor, request_ids: torch.Tensor, max_length: int) -> None:
        page_starts, size = self._page_starts(requests, max_length), self.page_size
        window_starts = self.token_to_kv_pool.translate_loc_from_full_to_swa(page_starts).int()
        tables = page_starts // size, window_starts // size, requests.int()[:, None]
        self.forward_metadata = Step(request_ids, max_length, *tables)

    def caches(self, layer_id: int) -> Caches:
        pool, step = self.token_to_kv_pool, self.forward_metadata
        window = self._rows(pool.get_swa_raw_buffer(layer_id), pool.swa_kv_pool)
        ratio, number, entry_pool = pool.layer_mapping[layer_id]
        entries = index_keys = None
        if ratio:
            rows = Pages(self._rows(entry_pool.kv_buffer[number], entry_pool), step.pages)
            entries = Pooled(rows, self._state(pool.get_attention_compress_states(layer_id)))
        if ratio in pool.index_pools:
            keys = pool.get_index_k_with_scale_buffer(layer_id)
            pages = Pages(keys.unflatten(1, (entry_pool.page_size, -1)), step.pages)
            index_keys = Pooled(pages, self._state(pool.get_indexer_compress_states(layer_id)))
        window_pages = Pages(window, step.window_pages)
        stores = window_pages, entries, index_keys
        return Caches(step.request_ids, step.max_length, *stores, step.long_chunks)

    @staticmethod
    def _rows(buffer: torch.Tensor, pool: Any) -> torch.Tensor:
        """[pages, page size, row], from pages of bytes that may end in padding."""
        size = pool.page_size
        rows = buffer[:, : size * pool.kv_cache_total_dim].unflatten(1, (size, -1))
        return rows if pool.dtype == torch.float8_e4m3fn else rows.view(pool.dtype)

    def _state(self, pool: Any) -> PoolState:
        """A request has one ring at ratio 128. At 4 each window page has, for prefix hits."""
        step, rows, ring = self.forward_metadata, pool.kv_score_buffer.kv_score, pool.ring_size
        values, scores = rows[: len(rows) // ring * ring].unflatten(0, (-1, ring)).chunk(2, -1)
        if pool.request_scoped:
            return PoolState(values, scores, step.request_slots)
        return PoolState(values, scores, step.window_pages, pool.swa_page_size)
