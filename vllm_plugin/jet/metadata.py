"""Turning vLLM's description of a batch into the mixer's `SequenceBatch`."""

from dataclasses import dataclass
from functools import cached_property

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.kv_cache_interface import MambaSpec

from shared_ops.jet import SequenceBatch
from shared_ops.runtime.dispatch import kernel_refusal

_NULL_BLOCK, _PADDING_SLOT = 0, -1


@dataclass
class _Step:
    """vLLM's own buffers, which it refills in place for each step."""

    starts: torch.Tensor
    lengths: torch.Tensor
    decodes: int
    block_size: int
    block_tables: list[torch.Tensor]  # the 2B's layers fall in twelve groups, a table each

    @cached_property
    def batches(self) -> list[SequenceBatch]:
        """One for each table. The first layer asks, so a whole CUDA graph holds these launches."""
        has_state = self.lengths > self.starts.diff()
        # The state is in the last token's block. Without prefix caching, one block spans all.
        columns = (self.lengths - 1).clamp_(min=0) // self.block_size
        tables = torch.stack([table[: len(columns)] for table in self.block_tables])
        slots = tables.gather(2, columns.long()[:, None].expand(len(tables), -1, 1)).squeeze(2)
        # Dummy requests name the null block, which attention layers also read: never write it.
        torch.threshold_(slots, _NULL_BLOCK, _PADDING_SLOT)
        return [SequenceBatch(self.starts, own, has_state, self.decodes) for own in slots]


@dataclass(frozen=True)
class JetMetadata:
    step: _Step
    group: int

    @property
    def batch(self) -> SequenceBatch:
        return self.step.batches[self.group]


class JetMetadataBuilder(AttentionMetadataBuilder[JetMetadata]):
    """vLLM's linear-attention builder returns new tensors, which a CUDA graph would not follow."""

    reorder_batch_threshold = 1
    supports_update_block_table = True

    def __init__(
        self,
        kv_cache_spec: MambaSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # abstract there

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: MambaSpec
    ) -> AttentionCGSupport:
        """The reference reads the batch on the host, so vLLM must run it between its graphs."""
        if kernel_refusal(torch.device(current_platform.device_type)):
            return AttentionCGSupport.NEVER
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> JetMetadata:
        common, requests = common_attn_metadata, common_attn_metadata.num_reqs
        starts, lengths = common.query_start_loc[: requests + 1], common.seq_lens[:requests]
        decodes, *_ = split_decodes_and_prefills(common)
        block_size, table = self.kv_cache_spec.block_size, common.block_table_tensor
        return JetMetadata(_Step(starts, lengths, decodes, block_size, [table]), 0)

    def update_block_table(
        self, metadata: JetMetadata, blk_table: torch.Tensor, slot_mapping: torch.Tensor
    ) -> JetMetadata:
        metadata.step.block_tables.append(blk_table)
        return JetMetadata(metadata.step, len(metadata.step.block_tables) - 1)


class JetBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "TWINHULL_JET"

    @staticmethod
    def get_builder_cls() -> type[JetMetadataBuilder]:
        return JetMetadataBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True
