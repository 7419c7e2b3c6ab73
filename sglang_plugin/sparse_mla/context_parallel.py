"""Decode context parallelism: a rank holds every index key, and every n-th latent row."""

import math
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_dcp import DcpPageTableCache, localize_dcp_page_table
from sglang.srt.layers.dcp.layout import is_mla_dcp_lse_base_on_e
from sglang.srt.runtime_context import get_parallel

from sglang_plugin.compat.sparse_features import refuse_weight_updates
from sglang_plugin.flags import SPARSE_MLA_BACKEND
from sglang_plugin.sparse_mla.backend import SparseMlaBackend
from shared_ops import sparse_mla_attention


class ContextParallelBackend(SparseMlaBackend):
    """Slot s is row s // n of rank s % n. SGLang gathers the heads, and merges the results."""

    def __init__(self, runner: Any) -> None:
        self.ranks, self.rank = get_parallel().attn_dcp_size, get_parallel().attn_dcp_rank
        self.lse_scale = 1.0 if is_mla_dcp_lse_base_on_e(SPARSE_MLA_BACKEND) else math.log2(math.e)
        self.last_selection = DcpPageTableCache()  # for the layers that share a top-k
        super().__init__(runner)
        if get_parallel().dcp_replicate_q_proj:
            refuse_weight_updates(runner.model)

    def _map_tokens(self, batch: Any, longest: int) -> None:
        super()._map_tokens(batch, longest)
        slots = batch.out_cache_loc
        self._own_slots = (slots // self.ranks).where(slots % self.ranks == self.rank, -1)

    def own_slots(self, batch: Any) -> torch.Tensor:
        return self._own_slots

    def _attend(
        self, q: torch.Tensor, cache: torch.Tensor, selection: torch.Tensor, layer: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A token with no row here gives an lse of +inf, which SGLang's merges take as empty."""
        rows, counts = localize_dcp_page_table(
            self.last_selection,
            metadata=self.forward_metadata,
            layer_id=layer.layer_id,
            topk_indices=selection,
            page_table=selection,
            dcp_size=self.ranks,
            dcp_rank=self.rank,
        )
        out, _, lse = sparse_mla_attention(
            *(q, cache, rows, layer.scaling, self.attention.latent_width),
            topk_length=counts,
            kv_format=self.attention.kv_format,
        )
        return out.flatten(1), lse.mul_(self.lse_scale)
