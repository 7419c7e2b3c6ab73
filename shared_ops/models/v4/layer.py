"""DeepSeek V4's decoder layer, whose residual is four streams that each sublayer mixes (mHC)."""

from typing import Any

import torch
from torch import nn

from shared_ops import mhc_head, mhc_post, mhc_pre
from shared_ops.models.v4.caches import Reach
from shared_ops.models.v4.parameters import Norm, norm, parameter


def first_streams(embeddings: torch.Tensor, config: Any) -> torch.Tensor:
    """[tokens, streams, hidden], without a copy."""
    return embeddings[:, None].expand(-1, config.hc_mult, -1)


class _Mixing(nn.Module):
    def __init__(self, config: Any, outputs: int, parts: int) -> None:
        super().__init__()
        self.eps = config.hc_eps
        self.fn = parameter(outputs, config.hc_mult * config.hidden_size, dtype=torch.float32)
        self.base = parameter(outputs, dtype=torch.float32)
        self.scale = parameter(parts, dtype=torch.float32)


class SublayerMixing(_Mixing):
    def __init__(self, config: Any) -> None:
        super().__init__(config, (2 + config.hc_mult) * config.hc_mult, parts=3)
        self.iterations = config.hc_sinkhorn_iters

    def forward(self, streams: torch.Tensor, then: Norm) -> tuple[torch.Tensor, ...]:
        """The sublayer's normed input, and the two weights that `mhc_post` takes."""
        return mhc_pre(
            *(streams, self.fn, self.scale, self.base),
            norm_weight=then.weight,
            norm_eps=then.eps,
            eps=self.eps,
            iterations=self.iterations,
        )


class HeadMixing(_Mixing):
    """A model's `hc_head`."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, config.hc_mult, parts=1)

    def forward(self, streams: torch.Tensor, then: Norm) -> torch.Tensor:
        """The final hidden states, normed by the model's `norm`."""
        weights = self.fn, self.scale, self.base
        return mhc_head(streams, *weights, norm_weight=then.weight, norm_eps=then.eps, eps=self.eps)


class DecoderLayer(nn.Module):
    """Around an engine's `attn(x, reach, *batch)` and `ffn(x, input_ids, *batch)`."""

    def __init__(self, config: Any, attn: nn.Module, ffn: nn.Module) -> None:
        super().__init__()
        self.attn, self.ffn = attn, ffn
        self.hc_attn, self.hc_ffn = SublayerMixing(config), SublayerMixing(config)
        self.attn_norm = norm(config.hidden_size, config.rms_norm_eps)
        self.ffn_norm = norm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, streams: torch.Tensor, reach: Reach, input_ids: torch.Tensor | None, *batch: Any
    ) -> torch.Tensor:
        """New streams. Those given are left as they are."""
        x, *weights = self.hc_attn(streams, self.attn_norm)
        streams = mhc_post(self.attn(x, reach, *batch), streams, *weights)
        x, *weights = self.hc_ffn(streams, self.ffn_norm)
        return mhc_post(self.ffn(x, input_ids, *batch), streams, *weights, out=streams)
