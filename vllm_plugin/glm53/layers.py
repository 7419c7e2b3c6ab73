"""The decoder layer on twinhull's mHC, and linear attention where vLLM's kernels cannot run."""

from copy import copy
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.models.glm5next.common.kda import Glm5NextLinearAttention
from vllm.models.glm5next.common.model import Glm5NextDecoderLayer

from shared_ops import mhc_post
from shared_ops.models.glm53.layer import LinearAttention, read_streams
from shared_ops.models.glm53.tensors import mixing_shapes
from vllm_plugin.jet.metadata import JetBackend


def needs_plain_torch(config: VllmConfig) -> bool:
    """vLLM's fused kernels for this model take 16-bit values on a GPU."""
    return config.device_config.device_type != "cuda" or config.model_config.dtype.itemsize > 2


class DecoderLayer(Glm5NextDecoderLayer):
    """Takes and returns the residual streams, [tokens, streams, hidden]."""

    def __init__(self, vllm_config: VllmConfig, config: Any, **place: Any) -> None:
        without_mhc = copy(config)
        without_mhc.mhc = False  # or vLLM would import and warm up its TileLang kernels
        super().__init__(vllm_config, without_mhc, **place)
        self.config = config
        for name, shape in mixing_shapes(config).items():
            setattr(self, name, nn.Parameter(torch.empty(shape, dtype=torch.float32)))
        if self.layer_kind == "kda":
            self.self_attn.o_norm.eps = config.rms_norm_eps  # vLLM leaves its default

    def forward(self, positions: torch.Tensor, streams: torch.Tensor) -> torch.Tensor:
        mixing = self.hc_attn_fn, self.hc_attn_scale, self.hc_attn_base
        x, *mix = read_streams(streams, mixing, self.input_layernorm.weight, self.config)
        streams = mhc_post(self.self_attn(hidden_states=x, positions=positions), streams, *mix)
        mixing = self.hc_ffn_fn, self.hc_ffn_scale, self.hc_ffn_base
        x, *mix = read_streams(streams, mixing, self.post_attention_layernorm.weight, self.config)
        return mhc_post(self.mlp(x), streams, *mix, out=streams)


class PlainLinearAttention(Glm5NextLinearAttention):
    def get_attn_backend(self) -> type[JetBackend]:
        return JetBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """It saves no state from within a chunk, so vLLM ends chunks where it wants one."""

    def _forward(
        self,
        qkv_proj_states: torch.Tensor,
        g1: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
        g2: torch.Tensor,
    ) -> None:
        if not (metadata := (get_forward_context().attn_metadata or {}).get(self.prefix)):
            core_attn_out.zero_()
            return
        windows, states = self.kv_cache
        windows = windows if self._conv_state_dim_first else windows.mT
        attend = LinearAttention(self.conv1d.weight, self.A_log, self.dt_bias, self.kda_lower_bound)
        core_attn_out[0] = attend(qkv_proj_states, g1[0], beta[0], windows, states, metadata.batch)
