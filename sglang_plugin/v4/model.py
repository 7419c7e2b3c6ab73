"""DeepSeek V4 from the shared layers and SGLang's parallel ones, under the checkpoint's names."""

from functools import cache, partial
from typing import Any

import torch
from sglang.srt.distributed import get_pp_indices
from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    RowParallelLinear,
)
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_model, get_parallel, process_model_config
from torch import nn

from sglang_plugin.sparse_mla.model import CheckedLoading
from sglang_plugin.v4.experts import Experts, load_expert
from shared_ops.models.checkpoint import Tensors
from shared_ops.models.v4 import attention
from shared_ops.models.v4.caches import Reach
from shared_ops.models.v4.checkpoint import CheckedLoad
from shared_ops.models.v4.config import ratios
from shared_ops.models.v4.layer import DecoderLayer, HeadMixing, first_streams
from shared_ops.models.v4.parameters import load_tensor, norm
from shared_ops.models.v4.rope import rope_table
from shared_ops.models.v4.tensors import ROUTED_EXPERT


class Linears:
    def __init__(self, quant_config: Any, prefix: str) -> None:
        self.rank, self.ranks = get_parallel().tp_rank, get_parallel().tp_size
        self._quant_config, self._prefix = quant_config, prefix

    def _named(self, name: str) -> dict[str, Any]:
        prefix = f"{self._prefix}.{name}"
        return {"bias": False, "quant_config": self._quant_config, "prefix": prefix}

    def replicated(self, name: str, inputs: int, outputs: list[int]) -> nn.Module:
        options = self._named(name) | {"parallel_group": "replicated"}
        if len(outputs) == 1:
            return ColumnParallelLinear(inputs, *outputs, **options)
        return MergedColumnParallelLinear(inputs, outputs, **options)

    def split_by_output(self, name: str, inputs: int, outputs: int) -> nn.Module:
        return ColumnParallelLinear(inputs, outputs, **self._named(name))

    def split_by_input(self, name: str, inputs: int, outputs: int) -> nn.Module:
        return RowParallelLinear(inputs, outputs, **self._named(name))


class Attention(attention.Attention):
    def __init__(self, layer_id: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.layer_id = layer_id

    def forward(self, x: torch.Tensor, reach: Reach) -> torch.Tensor:
        caches = get_attn_backend().caches(self.layer_id)
        attended = self.attend(self.project(x, reach.positions), reach, caches)
        return self.project_output(attended, reach.positions)


class Stage(nn.Module):
    """One pipeline stage of the model."""

    def __init__(self, config: Any, quant_config: Any) -> None:
        super().__init__()
        self.config, self.quant_config = config, quant_config
        self.pp_group = stages = get_parallel().pp_group
        self.start_layer, self.end_layer = get_pp_indices(
            config.num_hidden_layers, stages.rank_in_group, stages.world_size
        )
        self.ratios = ratios(config)[self.start_layer : self.end_layer]
        if stages.is_first_rank:
            self.embed = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleDict(self._layers(config, quant_config))
        if stages.is_last_rank:
            self.hc_head = HeadMixing(config)
            self.norm = norm(config.hidden_size, config.rms_norm_eps)
            self.head = ParallelLMHead(config.vocab_size, config.hidden_size)
            self.logits_processor = LogitsProcessor(config)

    def _layers(self, config: Any, quant_config: Any) -> dict[str, nn.Module]:
        # The overlap scheduler runs one step past a request's last.
        rope = cache(partial(rope_table, config, positions=process_model_config().context_len + 1))
        kv_format = "fp8_dsv4" if get_model().kv_cache_dtype == "fp8_e4m3" else "plain"
        layers: dict[str, nn.Module] = {}
        for number, ratio in enumerate(self.ratios, self.start_layer):
            linears = Linears(quant_config, f"layers.{number}.attn")
            attn = Attention(number, config, ratio, linears, rope(ratio > 0), kv_format)
            ffn = Experts(config, number, quant_config, f"layers.{number}.ffn")
            layers[str(number)] = DecoderLayer(config, attn, ffn)
        return layers

    def get_input_embeddings(self) -> nn.Module:
        return self.embed

    @torch.no_grad()
    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        pp_proxy_tensors: Any = None,
    ) -> Any:
        config = self.config
        if self.pp_group.is_first_rank:
            streams = first_streams(self.embed(input_ids), config)
        else:
            streams = pp_proxy_tensors["hidden_states"].unflatten(1, (config.hc_mult, -1))
        reach = Reach.of(positions, config.sliding_window, self.ratios)
        for layer in self.layers.values():
            streams = layer(streams, reach, input_ids)
        if not self.pp_group.is_last_rank:
            return PPProxyTensors({"hidden_states": streams.flatten(1)})
        hidden = self.hc_head(streams, self.norm)
        return self.logits_processor(input_ids, hidden, self.head, forward_batch)

    def load_weights(self, weights: Tensors) -> None:
        parameters = dict(self.named_parameters())
        for name, tensor in weights:
            if expert := ROUTED_EXPERT.fullmatch(name):
                layer, number, matrix, part = expert.groups()
                load_expert(self.get_submodule(layer), int(number), matrix, part, tensor)
            else:
                load_tensor(parameters, name, tensor)

    def post_load_weights(self) -> None:
        """Nothing is derived from the weights."""


class DeepseekV4ForCausalLM(CheckedLoading, Stage):
    checked_load: CheckedLoad  # type: ignore[assignment]

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        experts = None
        if quant_config is not None:
            # SGLang looks into the files, and guesses MXFP4 while they are not downloaded.
            found = "fp4" if quant_config.is_fp4_experts else "fp8"
            experts = getattr(config, "expert_dtype", None) or found
            quant_config.is_fp4_experts = experts == "fp4"
        super().__init__(config, quant_config)
        self.checked_load = CheckedLoad(config, range(self.start_layer, self.end_layer), experts)
