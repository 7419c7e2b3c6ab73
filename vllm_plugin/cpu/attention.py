"""The CPU platform's backend for ordinary attention: causal, windowed, cross and encoder-only."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from shared_ops.dense.attention import Visibility, attend, paged_attention, write_paged_cache


@dataclass
class DenseMetadata:
    query_starts: list[int]
    key_counts: list[int]
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    causal: bool


class DenseMetadataBuilder(AttentionMetadataBuilder[DenseMetadata]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # abstract in vLLM, but complete

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> DenseMetadata:
        batch = common_attn_metadata
        return DenseMetadata(
            query_starts=batch.query_start_loc_cpu.tolist(),
            key_counts=batch.seq_lens.tolist(),
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            causal=bool(batch.causal),
        )


class DenseImpl(AttentionImpl[DenseMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        features = {"ALiBi": alibi_slopes, "logit soft-capping": logits_soft_cap or None, **extras}
        if found := [feature for feature, value in features.items() if value is not None]:
            raise ValueError(
                f"twinhull's CPU platform does not support attention with {', '.join(found)}"
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.num_kv_heads = num_kv_heads
        self.scale = float(scale)
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.has_cache = attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER)

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.has_cache:
            write_paged_cache(key, value, kv_cache, slot_mapping)

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: DenseMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        batch = attn_metadata
        if batch is None:  # a profiling run
            return output.zero_()
        visibility = Visibility(causal=batch.causal, window=self.sliding_window)
        if self.has_cache:
            return output.copy_(
                paged_attention(
                    query,
                    kv_cache,
                    batch.block_table,
                    batch.query_starts,
                    batch.key_counts,
                    self.scale,
                    visibility,
                )
            )
        for start, stop in pairwise(batch.query_starts):
            rows = slice(start, stop)
            output[rows] = attend(query[rows], key[rows], value[rows], self.scale, visibility)
        return output


class DenseBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks this name up in its list of backends

    @staticmethod
    def get_impl_cls() -> type[DenseImpl]:
        return DenseImpl

    @staticmethod
    def get_builder_cls() -> type[DenseMetadataBuilder]:
        return DenseMetadataBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True
