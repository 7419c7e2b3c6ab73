"""Jet-Nemotron: vLLM's Llama decoder, with a choice of mixer in each layer."""

from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_pp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateCopyFuncCalculator
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid, SupportsLoRA, SupportsPP
from vllm.model_executor.models.llama import LlamaAttention, LlamaDecoderLayer, LlamaModel
from vllm.model_executor.models.utils import PPMissingLayer, extract_layer_index, maybe_prefix
from vllm.sequence import IntermediateTensors

from shared_ops.models.checkpoint import Tensors
from shared_ops.models.jet.checkpoint import STACKED, CheckpointLoader
from shared_ops.models.jet.mixer import IN_PARTS
from shared_ops.models.jet.stored import keep_stored_names
from vllm_plugin.compat.jet import update_in_place
from vllm_plugin.jet import lone_token
from vllm_plugin.jet.layer import JetLayer, Shapes, state_dtypes, state_shapes

_LLAMAS_FIELDS = (
    *("hidden_size", "intermediate_size", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)


def _decoder_layer(vllm_config: VllmConfig, prefix: str) -> LlamaDecoderLayer:
    config, layer = vllm_config.model_config.hf_config, extract_layer_index(prefix)

    def mixer(**options: Any) -> nn.Module:
        if layer in config.linear_layer_ids:
            return JetLayer(vllm_config, options["prefix"])
        window = config.attention_window(layer)
        in_llamas_terms = SimpleNamespace(
            head_dim=config.attention_head_dim,
            rope_parameters=config.rope_parameters,
            layer_types=["sliding_attention"] * config.num_hidden_layers if window else None,
            sliding_window=window,
        )
        options |= {"config": in_llamas_terms, "bias": True, "bias_o_proj": False}
        return LlamaAttention(**options)

    shared_with_llama = SimpleNamespace(**{name: getattr(config, name) for name in _LLAMAS_FIELDS})
    return LlamaDecoderLayer(vllm_config, prefix, shared_with_llama, attn_layer_type=mixer)


class JetNemotronForCausalLM(
    nn.Module, HasInnerState, IsHybrid, SupportsLoRA, SupportsPP, WeightReloadValidator
):
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = {
        stack: [part.rpartition(".")[2] for part in parts]
        for stack, parts in {**STACKED, "in_proj": IN_PARTS}.items()
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.model = LlamaModel(
            vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model"), layer_type=_decoder_layer
        )
        self.lm_head = PPMissingLayer()
        if get_pp_group().is_last_rank:
            self.lm_head = ParallelLMHead(
                config.vocab_size, config.hidden_size, prefix=maybe_prefix(prefix, "lm_head")
            )
            if config.tie_word_embeddings:
                self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)
        self.make_empty_intermediate_tensors = self.model.make_empty_intermediate_tensors
        self.loader = CheckpointLoader(config, quantized=vllm_config.quant_config is not None)
        self.has_plain_layers = lone_token.has_plain_layers(vllm_config)
        keep_stored_names(self, below="mixer.")
        if not self.loader.is_quantized:
            update_in_place(self)

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Shapes:
        return state_shapes(vllm_config)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[torch.dtype, ...]:
        return state_dtypes(vllm_config)

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Any, ...]:
        return MambaStateCopyFuncCalculator.gated_delta_net_state_copy_func()

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.embed_input_ids(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor | IntermediateTensors:
        is_piecewise = get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
        if self.has_plain_layers and len(positions) == 1 and not is_piecewise:
            hidden = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
            return lone_token.decode(self.model, positions, hidden)
        return self.model(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Tensors) -> set[str]:
        return self.loader.load(self, weights)

    def process_weights_after_loading(self) -> None:
        """vLLM calls this after every loader, those that bypass `load_weights` too."""
        self.loader.is_loaded = True
        if self.has_plain_layers:
            lone_token.warm_up(self.model)

    def validate_weight_reload(self) -> None:
        self.loader.check_update()
