"""SGLang's batch and state pool, as arguments for the Jet mixer."""

from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase

from shared_ops.jet import SequenceBatch
from shared_ops.models.jet.mixer import JetMixer


class JetStateBackend(MambaAttnBackendBase):
    def __init__(self, model_runner: Any) -> None:
        super().__init__(model_runner)
        # SGLang's warm-up request can be turned off, and its graphs hold no prefill.
        for layer_id, layer in enumerate(model_runner.model.model.layers):
            if isinstance(layer.self_attn, JetMixer):
                layer.self_attn.warm_up(*self.states(layer_id))

    def sequences(self, forward_batch: Any) -> SequenceBatch:
        slots = self.forward_metadata.mamba_cache_indices
        starts = self.forward_metadata.query_start_loc
        if forward_batch.forward_mode.is_decode():
            has_state = torch.ones_like(slots, dtype=torch.bool)
            return SequenceBatch(starts, slots, has_state, num_decodes=len(slots))
        return SequenceBatch(starts, slots, forward_batch.extend_prefix_lens > 0)

    def states(self, layer_id: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The layer's convolution windows and recurrent states, for every slot."""
        cache = self.state_layer_cache(layer_id)
        return cache.conv[0], cache.temporal
