"""The attention backend: writes latent rows, and attends over those that the indexer selected."""

from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import ModelConfig, get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, MLAAttentionImpl, MultipleOf

from shared_ops.models.sparse.chunks import MOST_SCRATCH_BYTES
from shared_ops.models.sparse.layer import LatentAttention
from shared_ops.models.sparse.warm_up import warm_up_attention, warm_up_latent_inputs
from vllm_plugin import names
from vllm_plugin.sparse_mla import options
from vllm_plugin.sparse_mla.metadata import TokenMetadata, TokenMetadataBuilder


class SparseMLAImpl(MLAAttentionImpl[TokenMetadata]):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False
    supports_dcp = True
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    outer: Any  # the `SparseLayer` around this one, which vLLM cannot look up by name

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        topk_indices_buffer: torch.Tensor,
        **other_settings: Any,
    ) -> None:
        if not options.is_configured(get_current_vllm_config().model_config):
            raise ValueError(
                f"{names.SPARSE_MLA_BACKEND} must be chosen with --attention-backend, and "
                "VLLM_PLUGINS, if set, must include twinhull"
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_lora_rank = kv_lora_rank
        self._max_keys = get_current_vllm_config().model_config.max_model_len
        # Scales are powers of two, as in vLLM's own rows, which a connector may bring or expect.
        kv_format = "fp8_ds_mla_pow2" if kv_cache_dtype == "fp8_ds_mla" else "plain"
        self.attention = LatentAttention(kv_lora_rank, kv_format, bool(envs.VLLM_BATCH_INVARIANT))
        # One for the whole model: a layer without an indexer finds the last selection in it.
        self.topk_indices_buffer = topk_indices_buffer

    def warm_up(self, model: ModelConfig, page: torch.Tensor) -> None:
        warm_up_latent_inputs(self.outer, self.outer.key_weights, page, self.attention)
        warm_up_attention(
            model.hf_text_config, model.dtype, page, self.attention, self._heads_attended
        )

    @property
    def _heads_attended(self) -> int:
        """Ranks that share the rows each attend with all of their heads."""
        return self.num_heads * self.dcp_world_size

    def reserve_workspace(self) -> None:
        """Shows vLLM's memory profiler a full batch's queries (twice) and outputs, in 16 bits."""
        width = self.head_size + 2 * self.kv_lora_rank
        shape = len(self.topk_indices_buffer), self._heads_attended, width
        held = [self.topk_indices_buffer.new_empty(shape, dtype=torch.bfloat16)]
        if self.attention.decodes_chunks:  # one request's rows, and the selection among them
            size = min(MOST_SCRATCH_BYTES, 2 * self.head_size * self._max_keys)
            held.append(
                held[0].new_empty(size + self.topk_indices_buffer.nbytes, dtype=torch.uint8)
            )

    def forward_mqa(
        self,
        q: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: TokenMetadata,
        layer: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        slots = self.topk_indices_buffer[: len(q)]
        if self.dcp_world_size > 1:  # vLLM merges the ranks' results
            q = q if layer.dcp_q_replicate else layer.dcp_manager.query_gather(q)
            return self.attention.attend_share(q, kv_c_and_k_pe_cache, slots, self.scale)
        operands = q, kv_c_and_k_pe_cache, slots, attn_metadata
        return self.attention.attend(*operands, self.scale, attn_metadata.chunks), None


class SparseMLABackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(options.CACHE_DTYPES)

    @staticmethod
    def get_name() -> str:
        return names.SPARSE_MLA_BACKEND

    @staticmethod
    def get_impl_cls() -> type[SparseMLAImpl]:
        return SparseMLAImpl

    @staticmethod
    def get_builder_cls() -> type[TokenMetadataBuilder]:
        return TokenMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(options.PAGE_MULTIPLE)]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        """`connectors.py` says which."""
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


class IndexKeyBackend(SparseMLABackend):
    """The same metadata, for the index cache. NIXL tells the two caches apart by their classes."""
