"""vLLM's GLM-5.3-Flash with twinhull's layers, pipeline stages and checked loading."""

from contextlib import ExitStack
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.models.glm5next.common.model import Glm5NextForConditionalGeneration
from vllm.sequence import IntermediateTensors

from shared_ops.models.checkpoint import Tensors
from shared_ops.models.glm53.checkpoint import CheckedGlm53Load
from vllm_plugin.compat import glm53 as compat
from vllm_plugin.compat.sparse_mla import CHECK_RELOADS, SKIP_BF16_ROUTER
from vllm_plugin.glm53.layers import needs_plain_torch
from vllm_plugin.sparse_mla.model import how_it_loads

_STREAMS = "hidden_states"


class Glm53ForConditionalGeneration(Glm5NextForConditionalGeneration):
    # Absent to `hasattr`. vLLM's own state only adds a decode path that bypasses the layers.
    get_model_state_cls = property()

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        patches = list(compat.WHILE_BUILDING)
        if needs_plain_torch(vllm_config):
            patches += [compat.USE_PLAIN_LINEAR_ATTENTION, SKIP_BF16_ROUTER]
            compat.TURN_PATCHES_IN_TORCH.apply()
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch.applied())
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        for module in self.visual.modules():
            if isinstance(module, RMSNorm):  # vLLM builds most with an eps of its own
                module.variance_epsilon = self.config.vision_config.rms_norm_eps
        text = self.language_model.model
        self.checked_load = CheckedGlm53Load(
            *(self, self.config, range(text.start_layer, text.end_layer)),
            has_tower=not isinstance(self.visual, StageMissingLayer),
            **how_it_loads(vllm_config),
        )
        CHECK_RELOADS.apply()

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        text = self.config.text_config
        shape = (batch_size, text.hc_mult, text.hidden_size)
        return IntermediateTensors({_STREAMS: torch.zeros(shape, dtype=dtype, device=device)})

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
        **media: Any,
    ) -> torch.Tensor | IntermediateTensors:
        text = self.language_model.model
        if intermediate_tensors is not None:
            streams = intermediate_tensors[_STREAMS]
        else:
            embedded = text.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            streams = embedded[:, None].expand(-1, text.config.hc_mult, -1)
        for layer in range(text.start_layer, text.end_layer):
            streams = text.layers[layer](positions, streams)
        if not get_pp_group().is_last_rank:
            return IntermediateTensors({_STREAMS: streams})
        return text.norm(streams.mean(1))

    def load_weights(self, weights: Tensors) -> set[str]:
        return super().load_weights(self.checked_load(weights))

    def process_weights_after_loading(self) -> None:
        """Every loader ends here, also those that never call `load_weights`."""
        super().process_weights_after_loading()
        self.checked_load.whole = False
