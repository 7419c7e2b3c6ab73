"""The attention backend: SGLang's batch and pools, as arguments for the sparse MLA operators."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel

from sglang_plugin.sparse_mla.base import TokenMapBackend
from sglang_plugin.sparse_mla.indexer import TwinhullIndexer
from shared_ops.formats.index_page import SCALE_BYTES
from shared_ops.models.sparse.layer import LatentAttention, TokenMap
from shared_ops.models.sparse.warm_up import warm_up_attention, warm_up_indexer


class SparseMlaBackend(TokenMapBackend):
    """Runs on SGLang's own DSA pool, which accounts for the index keys and moves them."""

    def __init__(self, runner: Any, drafted: int = 0) -> None:
        pool = runner.token_to_kv_pool
        super().__init__(runner, pool.index_page_size)
        self.drafted = drafted
        kv_format = "fp8_ds_mla" if pool.dsa_kv_cache_store_fp8 else "plain"
        batch_invariant = get_exec().deterministic.enable_deterministic_inference
        self.attention = LatentAttention(pool.kv_lora_rank, kv_format, batch_invariant)
        self._warm_up(runner.model_config, runner.model)

    def _warm_up(self, model: Any, network: torch.nn.Module) -> None:
        config, pool = model.hf_config, self.token_to_kv_pool
        rows = torch.zeros_like(self._latent_cache(pool.start_layer)[:1])
        warm_up_attention(config, model.dtype, rows, self.attention, self._heads(config))
        page = rows.new_zeros((1, self.page_size, pool.index_head_dim + SCALE_BYTES)).byte()
        # A pipeline stage may have none.
        if layer := next((x for x in network.modules() if isinstance(x, TwinhullIndexer)), None):
            warm_up_indexer(config, model.dtype, page, layer.glue)

    def _heads(self, config: Any) -> int:
        return config.num_attention_heads // get_parallel().attn_tp_size

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        """A chain of drafts needs no mask, so nothing here waits for them."""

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

    def prepare_mtp_seed_indices(self, slots: torch.Tensor, mode: Any) -> torch.Tensor:
        """Each request's last selection, for the next draft. A decode server takes positions."""
        if get_disagg().disaggregation_mode != "prefill":
            return slots
        page_size = self.page_size
        # Stable, since a page that the request holds may recur in the stale end of its row.
        pages, order = self.forward_metadata.block_table.sort(stable=True)
        found = order.gather(1, torch.searchsorted(pages, slots // page_size))
        return (found * page_size + slots % page_size).where(slots >= 0, -1).int()

    def _latent_cache(self, layer_id: int) -> torch.Tensor:
        """[slots, 1, width]. The pool's getters wait for a layer that HiCache is loading."""
        pool = self.token_to_kv_pool
        return pool.get_key_buffer(layer_id).view(pool.store_dtype)

    def index_cache(self, layer_id: int) -> torch.Tensor:
        pool = self.token_to_kv_pool
        return pool.get_index_k_with_scale_buffer(layer_id).unflatten(1, (self.page_size, -1))

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        *,
        q_rope: torch.Tensor,
        k_rope: torch.Tensor,
        topk_indices: torch.Tensor,
    ) -> Any:
        cache = self._latent_cache(layer.layer_id)
        if save_kv_cache:
            self.attention.write(k[:, 0], k_rope[:, 0], cache, self._own_slots(forward_batch))
        return self._attend(torch.cat((q, q_rope), -1), cache, topk_indices, layer)

    forward_decode = forward_extend

    def _own_slots(self, batch: Any) -> torch.Tensor:
        return batch.out_cache_loc

    def _attend(
        self, q: torch.Tensor, cache: torch.Tensor, selection: torch.Tensor, layer: Any
    ) -> Any:
        tokens = self.token_map(len(q))
        if missing := len(q) - len(selection):  # a draft step's, from an earlier step's batch
            selection = F.pad(selection, (0, 0, 0, missing), value=-1)
        out = self.attention.attend(q, cache, selection, tokens, layer.scaling, self.chunks)
        return out.flatten(1)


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
