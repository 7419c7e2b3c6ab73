"""The attention backend: SGLang's batch and pools, as arguments for the sparse MLA operators."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.runtime_context import get_disagg, get_exec

from sglang_plugin.sparse_mla.base import TokenMapBackend
from sglang_plugin.sparse_mla.indexer import TwinhullIndexer
from shared_ops.formats.index_page import SCALE_BYTES
from shared_ops.models.sparse.layer import LatentAttention
from shared_ops.models.sparse.warm_up import warm_up_indexer


class SparseMlaBackend(TokenMapBackend):
    """Runs on SGLang's own DSA pool, which accounts for the index keys and moves them."""

    def __init__(self, runner: Any, drafted: int = 0) -> None:
        pool = runner.token_to_kv_pool
        super().__init__(runner, pool.index_page_size)
        self.drafted = drafted
        kv_format = "fp8_ds_mla" if pool.dsa_kv_cache_store_fp8 else "plain"
        batch_invariant = get_exec().deterministic.enable_deterministic_inference
        self.attention = LatentAttention(pool.kv_lora_rank, kv_format, batch_invariant)
        self._warm_up_rows(runner)
        # A pipeline stage may have none.
        indexers = (x for x in runner.model.modules() if isinstance(x, TwinhullIndexer))
        if indexer := next(indexers, None):
            model, row_bytes = runner.model_config, pool.index_head_dim + SCALE_BYTES
            page = torch.zeros(1, self.page_size, row_bytes, dtype=torch.uint8, device=pool.device)
            warm_up_indexer(model.hf_config, model.dtype, page, indexer.glue)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        """A chain of drafts needs no mask, so nothing here waits for them."""

    def prepare_mtp_seed_indices(self, slots: torch.Tensor, mode: Any) -> torch.Tensor:
        """Each request's last selection, for the next draft. A decode server takes positions."""
        if get_disagg().disaggregation_mode != "prefill":
            return slots
        page_size = self.page_size
        # Stable, since a page that the request holds may recur in the stale end of its row.
        pages, order = self.forward_metadata.block_table.sort(stable=True)
        found = order.gather(1, torch.searchsorted(pages, slots // page_size))
        return (found * page_size + slots % page_size).where(slots >= 0, -1).int()

    def index_cache(self, layer_id: int) -> torch.Tensor:
        pool = self.token_to_kv_pool
        return pool.get_index_k_with_scale_buffer(layer_id).unflatten(1, (self.page_size, -1))


class DraftStepsBackend(AttentionBackend):
    """A backend for each step of the MTP layer but the first, which extends its cache."""

    def __init__(self, runner: Any, steps: int) -> None:
        super().__init__()
        self.runner_ids = runner.runner_ids
        self.attn_backends = [SparseMlaBackend(runner, drafted) for drafted in range(1, steps)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_in_graph(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """As in each step's backend, there is nothing to allocate."""
