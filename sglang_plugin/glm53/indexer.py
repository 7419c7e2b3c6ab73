"""The indexer layer: the checkpoint's projections, in front of our pooling and top-k."""

from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import nn

from sglang_plugin.sparse_mla.indexer import IndexerWeights
from shared_ops.models.glm53.layer import add_pooling_weights


class PooledIndexer(IndexerWeights):
    """Takes the arguments and parameter names of SGLang's `IndexerKPool`.

    It leaves out that class's Hadamard rotation and constant score scales, which do not change
    the order of the scores.
    """

    index_kpool_compress_gate: nn.Parameter
    index_kpool_compress_ape: nn.Parameter

    def __init__(self, *, config: Any, **of_the_weights: Any) -> None:
        super().__init__(config=config, **of_the_weights)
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
        q, k, weights = self.project(x, q_lora)
        gates = F.linear(x, self.index_kpool_compress_gate)
        return get_attn_backend().full_attn_backend.select(
            layer_id, q, weights, self.k_norm(k), gates, self.index_kpool_compress_ape
        )
