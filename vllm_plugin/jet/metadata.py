"""Turning vLLM's description of a batch into the mixer's `SequenceBatch`."""

from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class JetMetadata:
    batch: SequenceBatch
    columns: torch.Tensor  # [requests, 1]: where each row of a block table names the state's block


class JetMetadataBuilder(AttentionMetadataBuilder[JetMetadata]):
    """vLLM's linear-attention builder returns new tensors, which a CUDA graph would not follow."""

    reorder_batch_threshold = 1
    supports_update_block_table = True  # the 2B's layers fall in twelve groups, a table each

    def __init__(
        self,
        kv_cache_spec: MambaSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        rows = max(
            vllm_config.scheduler_config.max_num_seqs,
            vllm_config.compilation_config.max_cudagraph_capture_size or 0,
        )
        self._slots = torch.zeros(rows, 1, dtype=torch.int32, device=device)
        self._has_state = torch.zeros(rows, dtype=torch.bool, device=device)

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
        has_state = torch.gt(lengths, starts.diff(), out=self._has_state[:requests])
        # The state is in the last token's block. Without prefix caching, one block spans all.
        columns = (lengths - 1).clamp_(min=0).long()[:, None] // self.kv_cache_spec.block_size
        decodes, *_ = split_decodes_and_prefills(common)
        slots = self._look_up(common.block_table_tensor, columns)
        return JetMetadata(SequenceBatch(starts, slots, has_state, decodes), columns)

    def update_block_table(
        self, metadata: JetMetadata, blk_table: torch.Tensor, slot_mapping: torch.Tensor
    ) -> JetMetadata:
        slots = self._look_up(blk_table, metadata.columns)
        return replace(metadata, batch=metadata.batch._replace(state_slots=slots))

    def _look_up(self, block_table: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        slots = torch.gather(block_table, 1, columns, out=self._slots[: len(columns)])
        # Dummy requests name the null block, which attention layers also read: never write it.
        return torch.threshold_(slots, _NULL_BLOCK, _PADDING_SLOT).squeeze(1)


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
