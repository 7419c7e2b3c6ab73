"""The indexer's two caches: a key for each closed pool, and each request's open pool."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.models.glm5next.common.attention import Glm5NextIndexerCache, Glm5NextTailCache
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.mla.indexer import KpoolTailBackend

from shared_ops.models.glm53.layer import PoolMap, map_pools
from shared_ops.models.glm53.warm_up import warm_up_selection
from vllm_plugin.glm53.attention import RopelessBackend
from vllm_plugin.sparse_mla.metadata import TokenMetadataBuilder


class PoolMapBuilder(TokenMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A replayed graph reads the addresses that it was captured with.
        self._kept = {
            "key_counts": torch.empty_like(self._tokens),
            "positions": torch.empty_like(self._tokens),
            "slots": torch.empty_like(self._tokens, dtype=torch.int64),
        }

    def build(self, *args: Any, **kwargs: Any) -> PoolMap:  # type: ignore[override]
        tokens = super().build(*args, **kwargs)
        count = tokens.num_actual_tokens
        pools = map_pools(tokens, tokens.slot_mapping[:count])
        for field, kept in self._kept.items():
            setattr(pools, field, kept[:count].copy_(getattr(pools, field)))
        return pools


class PooledKeyBackend(RopelessBackend):
    @staticmethod
    def get_builder_cls() -> type[PoolMapBuilder]:
        return PoolMapBuilder


class PooledKeyCache(Glm5NextIndexerCache):
    def get_attn_backend(self) -> type[PooledKeyBackend]:
        return PooledKeyBackend

    def warm_up(self, model: ModelConfig, page: torch.Tensor) -> None:
        warm_up_selection(model.hf_text_config, model.dtype, page.view(1, -1, self.head_dim))


@dataclass
class OpenPoolMetadata:
    blocks: torch.Tensor  # [requests, 1]


class OpenPoolBuilder(AttentionMetadataBuilder[OpenPoolMetadata]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in vLLM
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> OpenPoolMetadata:
        return OpenPoolMetadata(common_attn_metadata.block_table_tensor[:, :1])


class OpenPoolBackend(KpoolTailBackend):
    @staticmethod
    def get_builder_cls() -> type[OpenPoolBuilder]:
        return OpenPoolBuilder


class OpenPoolCache(Glm5NextTailCache):
    """[blocks, keys then gates, pool, width]"""

    def get_attn_backend(self) -> type[OpenPoolBackend]:
        return OpenPoolBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> Any:
        """vLLM's is bf16 for any model, so where a chunk is cut would change a float32 result."""
        stock = super().get_kv_cache_config(vllm_config)
        return replace(stock, spec=replace(stock.spec, dtype=self.dtype))
