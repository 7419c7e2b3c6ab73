"""The shared attention layer, on vLLM's linear layers and caches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec

from shared_ops import PoolState
from shared_ops.formats import format_named
from shared_ops.formats.index_page import SCALE_BYTES
from shared_ops.models.sparse.layer import selection_scratch_bytes
from shared_ops.models.v4.attention import Attention, Projections
from shared_ops.models.v4.caches import Caches, Pages, Pooled, Reach
from shared_ops.models.v4.config import DENSE_RATIO, INDEXED_RATIO, pool_span, pool_width
from vllm_plugin.v4.backend import Table, TableBackend, WindowBackend
from vllm_plugin.v4.options import BLOCK_TOKENS

# As vLLM's own V4 has them: every group of caches then fills a block about equally.
_WINDOW_PAGE = 64
_STATE_PAGES = {INDEXED_RATIO: 4, DENSE_RATIO: 8}
_PAGE_ALIGNMENT = 512


@dataclass
class _Linears:
    prefix: str
    quant_config: Any

    def __post_init__(self) -> None:
        self.rank, self.ranks = get_tp_group().rank_in_group, get_tp_group().world_size

    def replicated(self, name: str, inputs: int, outputs: list[int]) -> nn.Module:
        if len(outputs) == 1:
            return linear.ReplicatedLinear(inputs, outputs[0], **self._options(name))
        options = self._options(name)
        return linear.MergedColumnParallelLinear(inputs, outputs, disable_tp=True, **options)

    def split_by_output(self, name: str, inputs: int, outputs: int) -> nn.Module:
        return linear.ColumnParallelLinear(inputs, outputs, **self._options(name))

    def split_by_input(self, name: str, inputs: int, outputs: int) -> nn.Module:
        return linear.RowParallelLinear(inputs, outputs, **self._options(name))

    def _options(self, name: str) -> dict[str, Any]:
        return {"bias": False, "quant_config": self.quant_config, "prefix": f"{self.prefix}.{name}"}


class _Cache(AttentionLayerBase):
    """Makes vLLM allocate one of a layer's caches."""

    def __init__(self, layer: "PagedAttention", config: KVCacheLayerConfig, backend: type) -> None:
        self._layer, self._config, self._backend = layer, config, backend
        self.kv_cache = torch.tensor([])

    def get_attn_backend(self) -> type:
        return self._backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        return self._config

    def bind_kv_cache(self, kv_cache: torch.Tensor) -> None:
        self.kv_cache = kv_cache.squeeze(1)  # its one head
        self._layer.warm_up_once_bound()


def _spec(page_tokens: int, width: int, dtype: torch.dtype, ratio: int = 1) -> MLAAttentionSpec:
    return MLAAttentionSpec(
        block_size=page_tokens,
        num_kv_heads=1,
        max_tp_shards=1,
        head_size=width,
        dtype=dtype,
        tokens_per_state=ratio,
        alignment=_PAGE_ALIGNMENT,
    )


def _cache_configs(config: VllmConfig, ratio: int, kv_format: str) -> dict[str, KVCacheLayerConfig]:
    """A compressor's state is a window too, so that a prefix hit finds it."""
    model, dtype = config.model_config.hf_config, config.model_config.dtype
    row = model.head_dim, dtype
    if kv_format != "plain":
        row = format_named(kv_format).row_bytes(model.head_dim, dtype), torch.uint8
    sliding = SlidingWindowManager.layer_config
    configs = {"window": sliding(_spec(_WINDOW_PAGE, *row), sliding_window=model.sliding_window)}
    pooled = {"entries": (model.head_dim, row)} if ratio else {}
    if ratio == INDEXED_RATIO:
        key = model.index_head_dim
        pooled["index_keys"] = key, (key + SCALE_BYTES, torch.uint8)
    for name, (width, stored) in pooled.items():
        configs[name] = FullAttentionManager.layer_config(_spec(BLOCK_TOKENS, *stored, ratio))
        state = _spec(_STATE_PAGES[ratio], 2 * pool_width(ratio, width), torch.float32)
        configs[f"{name}_state"] = sliding(state, sliding_window=pool_span(ratio))
    return configs


class PagedAttention(Attention):
    def __init__(
        self, config: VllmConfig, prefix: str, ratio: int, rope: torch.Tensor, quant_config: Any
    ) -> None:
        kv_format = "fp8_dsv4" if config.cache_config.cache_dtype == "fp8_ds_mla" else "plain"
        linears = _Linears(prefix, quant_config)
        super().__init__(config.model_config.hf_config, ratio, linears, rope, kv_format)
        self._prefix, self._max_length = prefix, config.model_config.max_model_len
        self._stores: dict[str, _Cache] = {}
        for name, cache_config in _cache_configs(config, ratio, kv_format).items():
            cache = _Cache(self, cache_config, WindowBackend if name == "window" else TableBackend)
            config.compilation_config.static_forward_context[f"{prefix}.{name}"] = cache
            self._stores[name] = cache

    def forward(self, x: torch.Tensor, reach: Reach) -> torch.Tensor:
        given = self.project(x, reach.positions)
        attended = torch.empty_like(given.q)
        self._attend_into(attended, reach, *given)
        return self.project_output(attended, reach.positions)

    @eager_break_during_capture
    def _attend_into(self, out: torch.Tensor, reach: Reach, *given: Any) -> None:
        """Reads the step's metadata, so it stays outside piecewise graphs."""
        if tables := get_forward_context().attn_metadata:
            caches = self._caches(lambda name: tables[f"{self._prefix}.{name}"], len(out))
            self.attend(Projections(*given), reach, caches, out)
            return
        # Shows vLLM's memory profiler a full batch's index scores, or its slots of all entries.
        if self.ratio:
            scratch = selection_scratch_bytes(len(out), self._max_length // self.ratio)
            out.new_empty(scratch, dtype=torch.uint8)
        out.zero_()

    def _caches(self, table_of: Callable[[str], Table], tokens: int) -> Caches:
        def pages(name: str) -> Pages:
            return Pages(self._stores[name].kv_cache, table_of(name).block_table)

        def pooled(name: str) -> Pooled | None:
            if name not in self._stores:
                return None
            state, table = pages(f"{name}_state")
            values, scores = state.chunk(2, -1)
            return Pooled(pages(name), PoolState(values, scores, table, state.shape[1]))

        step = table_of("window")
        assert step.request_ids is not None
        stores = pages("window"), pooled("entries"), pooled("index_keys")
        return Caches(step.request_ids[:tokens], step.max_length, *stores, step.long_chunks)

    @torch.inference_mode()
    def warm_up_once_bound(self) -> None:
        if all(store.kv_cache.numel() for store in self._stores.values()):
            padding = self.wo_a.new_full((1,), -1, dtype=torch.int32)
            table = Table(padding.new_zeros((1, 1)), self._max_length, padding)
            self.warm_up(self._caches(lambda name: table, 1))
