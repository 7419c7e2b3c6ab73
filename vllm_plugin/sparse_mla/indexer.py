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

from shared_ops.formats.index_page import SCALE_BYTES
from shared_ops.models.sparse.config import INNER_NORM_EPS
from shared_ops.models.sparse.layer import (
    index_operands,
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
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sharing = Sharing.of(get_current_vllm_config())

    def get_attn_backend(self) -> type[IndexKeyBackend]:
        return IndexKeyBackend

    def warm_up(self, model: ModelConfig, page: torch.Tensor) -> None:
        config, ranks = model.hf_config, self.sharing.keys
        warm_up_indexer(config, model.dtype, page, as_slots=False, key_ranks=ranks)


class Indexer(nn.Module):
    """Takes the arguments of vLLM's `Indexer`, whose kernels need DeepGEMM and sm89 or newer."""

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
        init_indexer_wk_weights_proj(self, hidden_size, quant_config, prefix)
        # An adapter wraps the two layers, and tensorizer replaces their parameters with no hook
        # after it. The one product would miss either.
        is_tensorized = vllm_config.load_config.load_format == "tensorizer"
        self.is_fused = vllm_config.lora_config is None and not is_tensorized
        if not self.is_fused:
            del self.wk_weights_proj
        self.k_norm = LayerNorm(self.head_dim, eps=INNER_NORM_EPS, dtype=torch.float32)
        self.k_cache = IndexKeyCache(
            self.head_dim + SCALE_BYTES, torch.uint8, f"{prefix}.k_cache", cache_config
        )

    def process_weights_after_loading(self) -> None:
        if self.is_fused:
            fuse_indexer_wk_weights_proj(self)

    def forward(
        self,
        hidden_states: torch.Tensor,
        q_latent: torch.Tensor,
        positions: torch.Tensor,
        rotary_emb: nn.Module,
    ) -> None:
        if self.is_fused:
            both, _ = self.wk_weights_proj(hidden_states)
            k, weights = both.split([self.head_dim, self.n_head], -1)
        else:
            k, weights = self.wk(hidden_states)[0], self.weights_proj(hidden_states)[0]
        operands = index_operands(
            self.wq_b(q_latent)[0], k, weights, positions, self.k_norm, rotary_emb
        )
        _select_keys(*operands, self.topk_indices_buffer, self.k_cache.prefix, self.max_model_len)


@opaque_op(names.INDEXER_OP, mutates=("selection",))
@eager_break_during_capture
def _select_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    k: torch.Tensor,
    selection: torch.Tensor,
    cache_name: str,
    max_model_len: int,
) -> None:
    """Reads the step's metadata, so it stays outside compiled code and piecewise graphs."""
    batch, layer, cache, _ = get_attention_context(cache_name)
    sharing, topk = layer.sharing, selection.shape[1]
    if batch is None:  # show vLLM's memory profiler the scores of a full batch
        size = selection_scratch_bytes(len(q), max_model_len)
        if ranks := sharing.keys or sharing.tokens:
            size += exchange_bytes(ranks, len(q), topk)
        k.new_empty(size, dtype=torch.uint8)
        return
    tokens = slice(batch.num_actual_tokens)
    operands = q[tokens], weights[tokens], k[tokens], cache, batch.slot_mapping[tokens], batch
    if sharing.keys:
        select_own_keys(*operands, sharing.keys, selection[tokens])
        return
    select_keys(
        *operands,
        topk,
        out=selection[tokens],
        split_among=sharing.tokens,
        split_min_tokens=sharing.min_tokens,
    )
