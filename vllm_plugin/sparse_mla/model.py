"""DeepSeek V3.2 and GLM-5: vLLM's portable model, with twinhull's indexer and checked loading."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_ep_group
from vllm.model_executor.model_loader import ep_weight_filter
from vllm.model_executor.models import utils
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM
from vllm.sequence import IntermediateTensors

from shared_ops.models.checkpoint import Tensors
from shared_ops.models.sparse.checkpoint import CheckedDraftLoad, CheckedLoad
from shared_ops.models.sparse.layer import set_latent_norm_eps
from vllm_plugin.compat.sparse_mla import (
    CHECK_ADAPTERS,
    CHECK_RELOADS,
    SKIP_BF16_ROUTER,
    USE_OUR_INDEXER,
    USE_OUR_LAYER,
)

_STREAMS = ["hidden_states", "residual"]


class SparseMLAForCausalLM(DeepseekV2ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with _built_for_twinhull(self, vllm_config):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        config, layers = self.config, range(self.model.start_layer, self.model.end_layer)
        self.checked_load = CheckedLoad(self, config, layers, **how_it_loads(vllm_config))
        # The top-k goes to the next stage with the hidden states, if any stage begins without one.
        attention = self.model.layers[layers.start].self_attn.mla_attn.mla_attn
        self._sent_along = utils.pp_topk_buffers(
            config, attention.impl.topk_indices_buffer, range(config.num_hidden_layers)
        )
        self.make_empty_intermediate_tensors = utils.make_empty_intermediate_tensors_factory(
            _STREAMS, config.hidden_size, self._sent_along
        )

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor | IntermediateTensors:
        if self._sent_along and (received := intermediate_tensors) is not None:
            utils.copy_pp_buffers(received, self._sent_along)
            intermediate_tensors = IntermediateTensors({name: received[name] for name in _STREAMS})
        output = super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)
        if isinstance(output, IntermediateTensors):
            for name, buffer in self._sent_along.items():
                # A copy, because the next step overwrites the buffer while this one is being sent.
                output[name] = buffer[: len(positions)].clone()
        return output

    def load_weights(self, weights: Tensors) -> set[str]:
        return super().load_weights(self.checked_load(weights))

    def process_weights_after_loading(self) -> None:
        """Every loader ends here, also those that never call `load_weights`."""
        self.checked_load.whole = False


class SparseMLADraft(DeepSeekMTP):
    """The MTP layer. It keeps a top-k buffer of its own."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with _built_for_twinhull(self, vllm_config):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        block = f"model.layers.{self.config.num_hidden_layers}.mtp_block"
        self.checked_load = CheckedDraftLoad(self, self.config, block, **how_it_loads(vllm_config))

    def load_weights(self, weights: Tensors) -> set[str]:
        loaded = super().load_weights(self.checked_load(weights))
        # vLLM would miss these two, which it then replaces with the model's own.
        shared = ("embed_tokens.weight", "shared_head.head.weight")
        return loaded | {name for name, _ in self.named_parameters() if name.endswith(shared)}

    def process_weights_after_loading(self) -> None:
        self.checked_load.whole = False


@contextmanager
def _built_for_twinhull(model: nn.Module, config: VllmConfig) -> Iterator[None]:
    is_float32 = config.model_config.dtype == torch.float32
    router = SKIP_BF16_ROUTER.applied() if is_float32 else nullcontext()
    with USE_OUR_INDEXER.applied(), USE_OUR_LAYER.applied(), router:
        yield
    set_latent_norm_eps(model)
    CHECK_RELOADS.apply()
    if config.lora_config:
        CHECK_ADAPTERS.apply()


def how_it_loads(config: VllmConfig) -> dict[str, Any]:
    return {
        "quantized": config.quant_config is not None,
        "experts": _experts_read(config),
        "converts": _converts_as_it_loads,
    }


def _converts_as_it_loads(name: str, module: nn.Module) -> bool:
    """Layers that are quantised on line, and the indexer's `wk`, which takes fp8 or 16 bits."""
    is_online = getattr(getattr(module, "quant_method", None), "uses_meta_device", False)
    return is_online or hasattr(module, "checkpoint_weight_loader")


def _experts_read(config: VllmConfig) -> set[int] | None:
    """The experts that vLLM's loader reads on this rank, if it skips the others."""
    parallel, count = config.parallel_config, config.model_config.hf_text_config.n_routed_experts
    if not (parallel.enable_expert_parallel and parallel.enable_ep_weight_filter):
        return None
    place = get_ep_group().world_size, get_ep_group().rank_in_group
    if parallel.enable_eplb:
        redundant = parallel.eplb_config.num_redundant_experts
        return ep_weight_filter.compute_eplb_local_expert_ids(count, redundant, *place)
    return ep_weight_filter.compute_local_expert_ids(
        count, *place, parallel.expert_placement_strategy
    )
