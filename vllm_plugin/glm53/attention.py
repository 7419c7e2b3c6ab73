"""The sparse backend, for rows without rope and pages that hold whole tiles of pooled keys."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.v1.attention.backend import MultipleOf

from shared_ops.formats import FP8_NOPE
from shared_ops.models.glm53.layer import POOL
from vllm_plugin.sparse_mla.backend import SparseMLABackend, SparseMLAImpl

BLOCK_MULTIPLE = POOL * 64  # the indexer's Hopper kernel takes pages of whole 64-key tiles


class RopelessImpl(SparseMLAImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.attention.kv_format != "plain":  # vLLM's own rows keep 128 bytes of zeros
            self.attention = replace(self.attention, kv_format=FP8_NOPE.name)

    def get_fp8_ds_mla_row_bytes(self) -> int:
        return FP8_NOPE.row_bytes(self.kv_lora_rank, torch.uint8)

    def warm_up(self, model: ModelConfig, page: torch.Tensor) -> None:
        # Other caches lie between this one's pages, and spaced pages have kernels of their own.
        super().warm_up(model, page.new_zeros((4, *page.shape[1:]))[::2])


class RopelessBackend(SparseMLABackend):
    @staticmethod
    def get_impl_cls() -> type[RopelessImpl]:
        return RopelessImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(BLOCK_MULTIPLE)]
