"""The shared Jet mixer as a layer whose state vLLM allocates."""

from functools import partial

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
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
from shared_ops.models.jet.mixer import FEATURES, IN_PARTS, JetMixer
from shared_ops.models.jet.stored import StoredMixer
from vllm_plugin.jet.metadata import JetBackend
from vllm_plugin.jet.registration import LAYER_OP

Shapes = tuple[tuple[int, ...], ...]


def state_shapes(config: VllmConfig) -> Shapes:
    """One request's convolution window and recurrent state, in one layer on one rank."""
    ranks = config.parallel_config.tensor_parallel_size
    shape = config.model_config.hf_config.cache_params(ranks).shape
    [(channels, kept)] = shape.conv
    window = channels, max(kept, 1)  # one tap keeps no token, but vLLM cannot lay out nothing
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


class JetLayer(JetMixer, MambaBase):
    kv_cache: tuple[torch.Tensor, ...]  # vLLM binds the two pools here

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        config, ranks = vllm_config.model_config.hf_config, get_tp_group()
        super().__init__(
            config.hidden_size,
            config.jet_block,
            column=partial(MergedColumnParallelLinear, quant_config=vllm_config.quant_config),
            row=partial(RowParallelLinear, quant_config=vllm_config.quant_config),
            prefix=prefix,
            tp_size=ranks.world_size,
            tp_rank=ranks.rank_in_group,
        )
        # What LoRA needs to know of each part of `in_proj`.
        self.in_proj.lora_packed_modules = [*IN_PARTS, "padding"][: len(self.in_sizes)]
        self.in_proj.replicated_shard_ids = (IN_PARTS.index(FEATURES),)
        if vllm_config.load_config.load_format == "tensorizer":
            self.mixer = StoredMixer(self)
        self.prefix = prefix
        self._shapes, self._dtypes = state_shapes(vllm_config), state_dtypes(vllm_config)
        self._channels_first = is_conv_state_dim_first()
        self._kept_tokens = config.jet_block.conv_size - 1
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
        return self.o_proj(self.mixed(self.in_proj(hidden_states)[0]))[0]

    def mixed(self, projected: torch.Tensor) -> torch.Tensor:
        out = projected.new_empty(projected.shape[0], self.channels)
        torch.ops.twinhull.jet_layer(projected, out, _encode_layer_name(self.prefix))
        return out

    def mix_current_batch(self, projected: torch.Tensor, out: torch.Tensor) -> None:
        if metadata := (get_forward_context().attn_metadata or {}).get(self.prefix):
            self.mix(projected, *self._as_operands(*self.kv_cache), metadata.batch, out)
        else:
            self._rehearse(projected, out)

    def _as_operands(
        self, windows: torch.Tensor, state: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        windows = windows if self._channels_first else windows.mT
        return windows if self._kept_tokens else windows[..., :0], state

    def _rehearse(self, projected: torch.Tensor, out: torch.Tensor) -> None:
        """A prompt on a pool of its own: the profile run compiles, and counts scratch memory."""
        layouts = zip(self._shapes, self._dtypes, strict=True)
        pools = (projected.new_empty(1, *shape, dtype=dtype) for shape, dtype in layouts)
        windows, state = self._as_operands(*pools)
        bounds = torch.arange(2, dtype=torch.int32, device=out.device) * len(out)
        self.mix(
            projected, windows, state, SequenceBatch(bounds, bounds[:1], bounds[:1].bool()), out
        )


@eager_break_during_capture
def _mix(projected: torch.Tensor, out: torch.Tensor, layer_name: LayerNameType) -> None:
    layer = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    layer.mix_current_batch(projected, out)


_LIBRARY = torch.library.Library("twinhull", "FRAGMENT")
direct_register_custom_op(LAYER_OP, _mix, ["out"], lambda *args: None, target_lib=_LIBRARY)
