"""The indexer layer: the checkpoint's projections, in front of our pooling and top-k."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.layernorm import LayerNorm
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import nn

from shared_ops.models.glm53.layer import add_pooling_weights
from shared_ops.models.sparse.config import INNER_NORM_EPS


class PooledIndexer(nn.Module):
    """Takes the arguments and parameter names of SGLang's `IndexerKPool`.

    It leaves out that class's Hadamard rotation and constant score scales, which do not change
    the order of the scores.
    """

    index_kpool_compress_gate: nn.Parameter
    index_kpool_compress_ape: nn.Parameter

    def __init__(self, *, config: Any, quant_config: Any, prefix: str, **from_config: Any) -> None:
        super().__init__()
        hidden, heads, width = config.hidden_size, config.index_n_heads, config.index_head_dim
        linear = partial(ReplicatedLinear, bias=False, quant_config=quant_config)
        self.wq_b = linear(config.q_lora_rank, heads * width, prefix=f"{prefix}.wq_b")
        self.wk = linear(hidden, width, prefix=f"{prefix}.wk")
        self.weights_proj = ReplicatedLinear(hidden, heads, bias=False)
        self.k_norm = LayerNorm(width, eps=INNER_NORM_EPS, dtype=torch.float32)
        add_pooling_weights(self, config)

    def forward(
        self,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        layer_id: int,
        return_indices: bool = True,
    ) -> torch.Tensor:
        """Returns int32 [tokens, columns] cache slots, padded with -1."""
        q, weights, k = self.wq_b(q_lora)[0], self.weights_proj(x)[0], self.wk(x)[0]
        gates = F.linear(x, self.index_kpool_compress_gate)
        return get_attn_backend().full_attn_backend.select(
            layer_id, q, weights, self.k_norm(k), gates, self.index_kpool_compress_ape
        )
