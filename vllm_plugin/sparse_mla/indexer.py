"""The indexer layer: vLLM's weights and cache allocation, twinhull's operators."""

from typing import Any

import torch
from torch import nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CacheConfig, ModelConfig, VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import LayerNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.sparse_attn_indexer import (
    fuse_indexer_wk_weights_proj,
    init_indexer_wk_weights_proj,
)
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

from shared_ops import positions_to_slots
from shared_ops.formats.index_page import SCALE_BYTES
from shared_ops.models.sparse.config import INNER_NORM_EPS
from shared_ops.models.sparse.layer import (
    IndexGlue,
    select_keys,
    select_own_keys,
    selection_scratch_bytes,
)
from shared_ops.models.sparse.ranks import exchange_bytes
from shared_ops.models.sparse.warm_up import warm_up_indexer
from shared_ops.runtime.torch_ops import opaque_op
from vllm_plugin import names
from vllm_plugin.sparse_mla.backend import IndexKeyBackend
from vllm_plugin.sparse_mla.sharing import Sharing


class IndexKeyCache(DeepseekV32IndexerCache):
    glue: IndexGlue

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sharing = Sharing.of(get_current_vllm_config())

    def get_attn_backend(self) -> type[IndexKeyBackend]:
        return IndexKeyBackend

    def warm_up(self, model: ModelConfig, page: torch.Tensor) -> None:
        warm_up_indexer(model.hf_config, model.dtype, page, self.glue, self.sharing.keys)


class IndexerWeights(nn.Module):
    """Takes the arguments of vLLM's indexers, whose kernels need DeepGEMM and sm89 or newer.

    The layer calls `project_keys`, and then this with the result. That leaves each token's slots
    of the latent cache in `topk_indices_buffer`.
    """

    wk: nn.Module
    weights_proj: nn.Module
    wk_weights_proj: nn.Module  # both as one product

    def __init__(
        self,
        vllm_config: VllmConfig,
        config: Any,
        hidden_size: int,
        q_lora_rank: int,
        quant_config: Any,
        cache_config: CacheConfig,
        topk_indices_buffer: torch.Tensor,
        prefix: str = "",
        is_inplace_rope: bool = False,
    ) -> None:
        super().__init__()
        self.topk_tokens = config.index_topk
        self.n_head = config.index_n_heads
        self.head_dim = config.index_head_dim
        self.max_model_len = vllm_config.model_config.max_model_len
        self.topk_indices_buffer = topk_indices_buffer
        self.wq_b = ReplicatedLinear(
            q_lora_rank,
            self.n_head * self.head_dim,
            bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.wq_b",
        )
        init_indexer_wk_weights_proj(self, hidden_size, vllm_config.quant_config, prefix)
        # An adapter wraps the two layers, and tensorizer replaces their parameters with no hook
        # after it. The one product would miss either.
        is_tensorized = vllm_config.load_config.load_format == "tensorizer"
        self.is_fused = vllm_config.lora_config is None and not is_tensorized
        if not self.is_fused:
            del self.wk_weights_proj
        self.k_norm = LayerNorm(self.head_dim, eps=INNER_NORM_EPS, dtype=torch.float32)
        self.add_caches(vllm_config, config, prefix)

    def add_caches(self, vllm_config: VllmConfig, config: Any, prefix: str) -> None:
        raise NotImplementedError

    def follow(self, rope: nn.Module, attention_name: str) -> None:
        """Learns what the layer builds after it."""
        self.attention_name = attention_name

    def process_weights_after_loading(self) -> None:
        if self.is_fused:
            fuse_indexer_wk_weights_proj(self)

    def project_keys(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The keys and the heads' weights."""
        if self.is_fused:
            return self.wk_weights_proj(hidden_states)[0].split([self.head_dim, self.n_head], -1)
        return self.wk(hidden_states)[0], self.weights_proj(hidden_states)[0]


class Indexer(IndexerWeights):
    def add_caches(self, vllm_config: VllmConfig, config: Any, prefix: str) -> None:
        self.k_cache = IndexKeyCache(
            self.head_dim + SCALE_BYTES, torch.uint8, f"{prefix}.k_cache", vllm_config.cache_config
        )

    def follow(self, rope: nn.Module, attention_name: str) -> None:
        super().follow(rope, attention_name)
        self.k_cache.glue = IndexGlue(self.k_norm, rope)

    def forward(
        self, q_latent: torch.Tensor, keys: tuple[torch.Tensor, ...], positions: torch.Tensor
    ) -> None:
        _select_keys(
            self.wq_b(q_latent)[0], keys[0], keys[1], positions, self.topk_indices_buffer,
            self.k_cache.prefix, self.attention_name, self.max_model_len,
        )  # fmt: skip


@opaque_op(names.INDEXER_OP, mutates=("selection",))
@eager_break_during_capture
def _select_keys(
    q: torch.Tensor,
    k: torch.Tensor,
    weights: torch.Tensor,
    positions: torch.Tensor,
    selection: torch.Tensor,
    cache_name: str,
    attention_name: str,
    max_model_len: int,
) -> None:
    """Reads the step's metadata, so it stays outside compiled code and piecewise graphs."""
    batch, layer, cache, _ = get_attention_context(cache_name)
    sharing, topk = layer.sharing, selection.shape[1]
    if batch is None:  # show vLLM's memory profiler the scores and fp8 queries of a full batch
        size = selection_scratch_bytes(len(q), max_model_len) + q.numel()
        if ranks := sharing.keys or sharing.tokens:
            size += exchange_bytes(ranks, len(q), topk)
        k.new_empty(size, dtype=torch.uint8)
        return
    tokens = slice(batch.num_actual_tokens)
    inputs = q[tokens], k[tokens], weights[tokens], positions[tokens]
    queries, head_weights = layer.glue(*inputs, cache, batch.slot_mapping[tokens])
    operands = queries, head_weights, cache, batch
    rows, _, rows_cache, _ = get_attention_context(attention_name)
    out, page_size = selection[tokens], rows_cache.shape[1]
    # vLLM gives both caches one block table unless it has put them in different groups.
    same_table = rows.block_table.data_ptr() == batch.block_table.data_ptr()
    as_slots = same_table and page_size == cache.shape[1] and not sharing.keys
    if sharing.keys:
        select_own_keys(*operands, sharing.keys, out)
    else:
        select_keys(
            *operands,
            topk,
            as_slots=as_slots,
            out=out,
            split_among=sharing.tokens,
            split_min_tokens=sharing.min_tokens,
        )
    if not as_slots:
        positions_to_slots(out, rows.block_table, rows.request_ids, page_size, out=out)
