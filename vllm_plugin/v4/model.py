"""DeepSeek V4 from the shared layers. vLLM's own calls FlashMLA, DeepGEMM and TileLang directly."""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.model_executor.models.utils import extract_layer_index, make_layers, maybe_prefix
from vllm.sequence import IntermediateTensors

from shared_ops.models.checkpoint import Tensors
from shared_ops.models.v4.caches import Reach
from shared_ops.models.v4.checkpoint import CheckedLoad
from shared_ops.models.v4.config import is_hashed, ratios
from shared_ops.models.v4.layer import DecoderLayer, HeadMixing, first_streams
from shared_ops.models.v4.parameters import load_tensor, norm
from shared_ops.models.v4.rope import rope_table
from shared_ops.models.v4.tensors import ROUTED_EXPERT
from vllm_plugin.compat.sparse_mla import CHECK_RELOADS, SKIP_BF16_ROUTER
from vllm_plugin.v4.attention import PagedAttention
from vllm_plugin.v4.experts import Experts


class DeepseekV4(nn.Module, SupportsPP):
    requires_raw_input_tokens = True  # a later stage may hold hash-routed layers

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        table = config.vocab_size, config.hidden_size
        if get_pp_group().is_first_rank:
            self.embed = VocabParallelEmbedding(*table, prefix=maybe_prefix(prefix, "embed"))
        self.start_layer, self.end_layer, self.layers = _layers(vllm_config, prefix)
        if get_pp_group().is_last_rank:
            self.hc_head, self.norm = HeadMixing(config), norm(table[1], config.rms_norm_eps)
            self.head = ParallelLMHead(*table, prefix=maybe_prefix(prefix, "head"))
        self.logits_processor = LogitsProcessor(config.vocab_size)

        self._stage = range(self.start_layer, self.end_layer)
        self._ratios = ratios(config)[self.start_layer : self.end_layer]
        self._expert_dtype = vllm_config.quant_config and vllm_config.quant_config.expert_dtype
        self.checked_load = CheckedLoad(config, self._stage, self._expert_dtype)
        CHECK_RELOADS.apply()

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.embed(input_ids)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        shape = batch_size, self.config.hc_mult, self.config.hidden_size
        return IntermediateTensors(
            {"hidden_states": torch.zeros(shape, dtype=dtype, device=device)}
        )

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: None = None,  # refused at start-up
    ) -> torch.Tensor | IntermediateTensors:
        if intermediate_tensors is None:
            streams = first_streams(self.embed(input_ids), self.config)
        else:
            streams = intermediate_tensors["hidden_states"]
        reach = Reach.of(positions, self.config.sliding_window, self._ratios)
        for layer in self._stage:
            streams = self.layers[layer](streams, reach, input_ids)
        if not get_pp_group().is_last_rank:
            return IntermediateTensors({"hidden_states": streams})
        return self.hc_head(streams, self.norm)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor | None:
        return self.logits_processor(self.head, hidden_states)

    def load_weights(self, weights: Tensors) -> set[str]:
        parameters = dict(self.named_parameters())
        scale = "weight_scale" if self._expert_dtype == "fp4" else "weight_scale_inv"
        loaded = set()
        for name, tensor in self.checked_load(weights):
            if not (found := ROUTED_EXPERT.fullmatch(name)):
                loaded.add(load_tensor(parameters, name, tensor))
                continue
            layer, expert, matrix, part = found.groups()
            stack, suffix = "w2" if matrix == "w2" else "w13", scale if part == "scale" else part
            place = f"{layer}.routed_experts.{stack}_{suffix}"
            target: Any = parameters[place]  # its loader skips the experts of other ranks
            target.weight_loader(target, tensor, place, shard_id=matrix, expert_id=int(expert))
            loaded.add(place)
        return loaded

    def process_weights_after_loading(self) -> None:
        """Every loader ends here, also those that never call `load_weights`."""
        self.checked_load.whole = False


def _layers(vllm_config: VllmConfig, prefix: str) -> tuple[int, int, nn.ModuleList]:
    model, block_fp8 = vllm_config.model_config, _with_float32_scales(vllm_config.quant_config)
    config = model.hf_config
    rope = cache(lambda compressed: rope_table(config, compressed, model.max_model_len))

    def build(prefix: str) -> DecoderLayer:
        layer = extract_layer_index(prefix)
        ratio = ratios(config)[layer]
        attn = PagedAttention(vllm_config, f"{prefix}.attn", ratio, rope(ratio > 0), block_fp8)
        ffn = Experts(vllm_config, f"{prefix}.ffn", is_hashed(config, layer), block_fp8)
        return DecoderLayer(config, attn, ffn)

    with SKIP_BF16_ROUTER.applied() if model.dtype == torch.float32 else nullcontext():
        return make_layers(config.num_hidden_layers, build, maybe_prefix(prefix, "layers"))


def _with_float32_scales(quant_config: Any) -> Fp8Config | None:
    """Beside MXFP4 experts vLLM would keep e8m0 scales. Every block-fp8 kernel takes float32."""
    if quant_config is None:
        return None
    block_fp8 = Fp8Config(weight_block_size=quant_config.weight_block_size)
    block_fp8.use_deep_gemm = quant_config.use_deep_gemm
    return block_fp8
