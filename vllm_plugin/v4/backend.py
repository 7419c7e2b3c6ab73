"""A step's metadata for DeepSeek V4's caches: their block tables, and each token's request.

The shared layer derives every slot from these and the positions, so any batch can replay in a
CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from shared_ops.models.families import DEEPSEEK_V4
from shared_ops.models.sparse.chunks import long_requests
from vllm_plugin import cache_layouts, names
from vllm_plugin.v4.options import BLOCK_TOKENS


@dataclass
class Table:
    block_table: torch.Tensor
    max_length: int
    request_ids: torch.Tensor | None = None  # for any number of tokens; -1 past the batch
    long_chunks: Sequence[slice] = ()


class TableBuilder(AttentionMetadataBuilder[Table]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **options: Any) -> None:  # abstract in vLLM
        super().__init__(*args, **options)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Table:
        return Table(common_attn_metadata.block_table_tensor, common_attn_metadata.max_seq_len)


class WindowBuilder(TableBuilder):
    """Every layer has a window, so only its groups pay for the request ids."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        capacity = max(
            self.vllm_config.scheduler_config.max_num_batched_tokens,
            self.vllm_config.compilation_config.max_cudagraph_capture_size or 0,
        )
        self._tokens = torch.arange(capacity, dtype=torch.int32, device=self.device)
        self._request_ids = torch.empty_like(self._tokens)  # a graph keeps reading this address

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Table:
        batch = common_attn_metadata
        count = int(batch.query_start_loc_cpu[batch.num_reqs])
        starts, ids = batch.query_start_loc[1 : batch.num_reqs], self._request_ids[:count]
        torch.searchsorted(starts, self._tokens[:count], right=True, out_int32=True, out=ids)
        # A dummy batch has no slots, and its block table may be a live request's.
        ids.masked_fill_(batch.slot_mapping[:count] < 0, -1)
        self._request_ids[count:] = -1
        chunks = long_requests(batch.query_start_loc_cpu[: batch.num_reqs + 1].diff().tolist())
        return Table(
            batch.block_table_tensor, batch.max_seq_len, self._request_ids, [*chunks.values()]
        )


class TableBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return names.SPARSE_MLA_BACKEND

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("DeepSeek V4's layers attend by themselves")

    @staticmethod
    def get_builder_cls() -> type[TableBuilder]:
        return TableBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return BLOCK_TOKENS

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return tuple(KVCacheLayout[name] for name in cache_layouts.served(DEEPSEEK_V4))

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


class WindowBackend(TableBackend):
    @staticmethod
    def get_builder_cls() -> type[WindowBuilder]:
        return WindowBuilder
