"""The shared Jet mixer as a layer whose state vLLM allocates."""

import torch
from torch import nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group, tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from shared_ops.hybrid import mamba2_state_dtype
from shared_ops.jet import SequenceBatch
from shared_ops.models.jet.mixer import JetMixer
from vllm_plugin.jet.metadata import JetBackend
from vllm_plugin.jet.registration import LAYER_OP

Shapes = tuple[tuple[int, ...], ...]


def state_shapes(config: VllmConfig) -> Shapes:
    """One request's convolution window and recurrent state, in one layer on one rank."""
    ranks = config.parallel_config.tensor_parallel_size
    shape = config.model_config.hf_config.cache_params(ranks).shape
    [window] = shape.conv
    return window if is_conv_state_dim_first() else window[::-1], shape.temporal


def state_dtypes(config: VllmConfig) -> tuple[torch.dtype, ...]:
    """vLLM's flags come first. Its default, a state in the model's dtype, would lose precision."""

    def first_set(default: torch.dtype, *flags: str) -> torch.dtype:
        return next((getattr(torch, flag) for flag in flags if flag != "auto"), default)

    model, cache = config.model_config, config.cache_config
    defaults = mamba2_state_dtype(model.hf_config, model_dtype=model.dtype)
    return (
        first_set(defaults.conv, cache.mamba_cache_dtype),
        first_set(defaults.temporal, cache.mamba_ssm_cache_dtype, cache.mamba_cache_dtype),
    )


class JetLayer(nn.Module, MambaBase):
    kv_cache: tuple[torch.Tensor, ...]  # vLLM binds the two pools here

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config, ranks = vllm_config.model_config.hf_config, get_tp_group()
        self.prefix = prefix
        self.is_sharded = ranks.world_size > 1
        self.mixer = JetMixer(
            config.hidden_size,
            config.jet_block,
            tp_size=ranks.world_size,
            tp_rank=ranks.rank_in_group,
        )
        self._shapes, self._dtypes = state_shapes(vllm_config), state_dtypes(vllm_config)
        self._channels_first = is_conv_state_dim_first()
        vllm_config.compilation_config.static_forward_context[prefix] = self

    @property
    def mamba_type(self) -> MambaAttentionBackendEnum:
        return MambaAttentionBackendEnum.LINEAR

    def get_attn_backend(self) -> type[JetBackend]:
        return JetBackend

    def get_state_shape(self) -> Shapes:
        return self._shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self._dtypes

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        projected = self.mixer.project_in(hidden_states)
        mixed = projected.new_empty(projected.shape[0], self.mixer.channels)
        torch.ops.twinhull.jet_layer(projected, mixed, _encode_layer_name(self.prefix))
        out = self.mixer.project_out(mixed)
        return tensor_model_parallel_all_reduce(out) if self.is_sharded else out

    def mix(self, projected: torch.Tensor, out: torch.Tensor) -> None:
        metadata = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if metadata is None:
            windows, state, batch = self._rehearsal(projected)
        else:
            (windows, state), batch = self.kv_cache, metadata.batch
        self.mixer.mix(
            projected, windows if self._channels_first else windows.mT, state, batch, out
        )

    def _rehearsal(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, SequenceBatch]:
        """One prompt on a pool of its own: vLLM's profile run then counts the scratch memory."""
        windows, state = (
            tokens.new_empty(1, *shape, dtype=dtype)
            for shape, dtype in zip(self._shapes, self._dtypes, strict=True)
        )
        bounds = torch.arange(2, dtype=torch.int32, device=tokens.device) * len(tokens)
        return windows, state, SequenceBatch(bounds, bounds[:1], bounds[:1].bool())


@eager_break_during_capture
def _mix(projected: torch.Tensor, out: torch.Tensor, layer_name: LayerNameType) -> None:
    get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)].mix(projected, out)


_LIBRARY = torch.library.Library("twinhull", "FRAGMENT")
direct_register_custom_op(LAYER_OP, _mix, ["out"], lambda *args: None, target_lib=_LIBRARY)
