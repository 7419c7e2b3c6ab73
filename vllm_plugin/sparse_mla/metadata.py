"""A step's batch as the operators want it: for each token, its request and how many keys it sees.

Only `chunks`, which a CUDA graph ignores, tells prefill from decode, so any batch can replay.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from shared_ops.models.sparse.chunks import Chunk, long_chunks
from shared_ops.models.sparse.layer import TokenMap
from vllm_plugin.sparse_mla.sharing import Sharing


@dataclass
class TokenMetadata(TokenMap):
    slot_mapping: torch.Tensor
    seq_lens: torch.Tensor
    # vLLM's MLA layer sends what is counted as decode to `forward_mqa`: here, everything.
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    chunks: Sequence[Chunk] = ()
    # Its merge of context-parallel ranks reads these two.
    query_start_loc: torch.Tensor | None = None
    decode: None = None


class TokenMetadataBuilder(AttentionMetadataBuilder[TokenMetadata]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._sharing = Sharing.of(vllm_config)
        capacity = max(
            vllm_config.scheduler_config.max_num_batched_tokens,
            vllm_config.compilation_config.max_cudagraph_capture_size or 0,
        )
        self._tokens = torch.arange(capacity, dtype=torch.int32, device=device)
        # A replayed graph reads the addresses that it was captured with.
        self._request_ids = torch.empty_like(self._tokens)
        self._key_counts = torch.empty_like(self._tokens)

        # Only now is the page size final.
        page = torch.zeros(kv_cache_spec.real_page_size_bytes, dtype=torch.uint8, device=device)
        page = page.view(kv_cache_spec.dtype).view(1, kv_cache_spec.block_size, -1)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        getattr(layer, "impl", layer).warm_up(vllm_config.model_config, page)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> TokenMetadata:
        batch = common_attn_metadata
        count, requests = batch.num_actual_tokens, batch.num_reqs
        tokens, ends = self._tokens[:count], batch.query_start_loc[1 : requests + 1]
        request_ids, key_counts = self._request_ids[:count], self._key_counts[:count]
        torch.searchsorted(ends[:-1], tokens, right=True, out_int32=True, out=request_ids)
        # A request's last token sees all of its keys, and each earlier token one fewer.
        offsets = batch.seq_lens[:requests] - ends + 1
        torch.add(tokens, offsets.index_select(0, request_ids), out=key_counts)
        self._sharing.count_own_keys(key_counts)
        if (unpadded := int(batch.query_start_loc_cpu[requests])) < count:
            request_ids[unpadded:] = -1
        token_counts = batch.query_start_loc_cpu[: requests + 1].diff().tolist()
        paging = batch.block_table_tensor, self.kv_cache_spec.block_size
        return TokenMetadata(
            request_ids=request_ids,
            key_counts=key_counts,
            max_keys=self._sharing.most_own_keys(batch.max_seq_len),
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            seq_lens=batch.seq_lens,
            num_actual_tokens=count,
            num_decode_tokens=count,
            num_decodes=requests,
            chunks=long_chunks(token_counts, *paging, batch.max_seq_len),
            query_start_loc=batch.query_start_loc,
        )

    def update_draft_decode_metadata(self, metadata: TokenMetadata) -> None:
        """A draft step has one token a request. In a CUDA graph this runs in place of `build`."""
        count = metadata.num_actual_tokens
        metadata.request_ids.copy_(self._tokens[:count])
        metadata.key_counts.copy_(metadata.seq_lens[:count])  # 0 for padding
        self._sharing.count_own_keys(metadata.key_counts)
