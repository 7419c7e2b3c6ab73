"""Rope for the latent attention, where vLLM's own would be a chain of small PyTorch kernels."""

import torch
from torch import nn
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding

from shared_ops import apply_rope


class LatentRope(nn.Module):
    def __init__(self, tables: DeepseekScalingRotaryEmbedding) -> None:
        super().__init__()
        self.tables = tables

    def forward(
        self, positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rope = self.tables.cos_sin_cache.chunk(2, -1)
        return apply_rope(q, positions, rope), apply_rope(k, positions, rope)


def replace_unfused_ropes(model: nn.Module) -> None:
    """vLLM's YaRN has a kernel only in FlashInfer."""
    for layer in list(model.modules()):
        if isinstance(layer, MultiHeadLatentAttentionWrapper):
            rope = layer.rotary_emb
            if isinstance(rope, DeepseekScalingRotaryEmbedding) and not rope.use_flashinfer:
                layer.rotary_emb = LatentRope(rope)
