"""The backend of the linear layers where SGLang's Triton kernels cannot run."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase

from shared_ops.jet import SequenceBatch
from shared_ops.models.glm53.layer import LinearAttention


class PlainLinearBackend(MambaAttnBackendBase):
    """It also keeps the states that the radix cache asks for, which SGLang calls tracking."""

    def __init__(self, model_runner: Any) -> None:
        super().__init__(model_runner)
        self.conv_states_shape = self.state_pool.mamba_cache.conv[0].mT.shape

    def _layer(self, layer: Any) -> tuple[Any, tuple[torch.Tensor, torch.Tensor]]:
        cache = self.state_layer_cache(layer.layer_id)
        pools = cache.conv[0].mT, cache.temporal
        attend = LinearAttention(layer.conv_weights, layer.A_log, layer.dt_bias, layer.lower_bound)
        return partial(attend, windows=pools[0], states=pools[1]), pools

    def forward_decode(
        self, *, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Any, b: Any, **unused: Any
    ) -> torch.Tensor:
        (attend, pools), metadata = self._layer(layer), self.forward_metadata
        slots = metadata.mamba_cache_indices
        batch = SequenceBatch(metadata.query_start_loc, slots, slots >= 0)
        out = attend(mixed_qkv, a, b[0], batch=batch)
        if (tracked := forward_batch.mamba_track_mask) is not None:
            for pool in pools:
                pool[metadata.mamba_track_indices[tracked]] = pool[slots[tracked]]
        return out[None]

    def forward_extend(
        self, *, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Any, b: Any, **unused: Any
    ) -> torch.Tensor:
        (attend, pools), metadata = self._layer(layer), self.forward_metadata
        starts, slots = metadata.query_start_loc, metadata.mamba_cache_indices
        inputs, resumes = (mixed_qkv, a[0], b[0]), forward_batch.extend_prefix_lens > 0
        if metadata.has_mamba_track_mask:
            # A tracked state ends at a page's end, so those tokens run once more, on a copy.
            lengths = forward_batch.mamba_track_aligned_lens()
            for request in forward_batch.mamba_track_mask.nonzero():
                start, length = int(starts[request]), int(lengths[request])
                copy = forward_batch.mamba_track_indices[request]
                for pool in pools:
                    pool[copy] = pool[slots[request]]
                part = SequenceBatch(starts.new_tensor([0, length]), copy, resumes[request])
                attend(*(x[start : start + length] for x in inputs), batch=part)
        return attend(*inputs, batch=SequenceBatch(starts, slots, resumes))[None]
