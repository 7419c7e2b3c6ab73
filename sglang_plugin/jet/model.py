"""Jet-Nemotron from SGLang's Qwen2 layers and the shared mixer."""

import math
from functools import partial
from typing import Any

import torch
from sglang.srt.distributed import tensor_model_parallel_all_reduce
from sglang.srt.hf_transformers import get_rope_config
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.pooler import Pooler, PoolingType
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.lora.utils import get_default_hidden_dim, get_stacked_multiply
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.qwen2 import Qwen2Attention, Qwen2MLP
from sglang.srt.runtime_context import get_parallel
from torch import nn

from sglang_plugin.jet.config import JetNemotronConfig
from shared_ops.jet import SequenceBatch, fused_swiglu, prepare_swiglu
from shared_ops.models.checkpoint import Tensors
from shared_ops.models.jet.checkpoint import CheckpointLoader
from shared_ops.models.jet.mixer import IN_PARTS, JetMixer
from shared_ops.models.jet.stored import keep_stored_names


def _attention(
    config: JetNemotronConfig, layer_id: int, quant_config: Any, prefix: str
) -> nn.Module:
    rope_theta, rope_scaling = get_rope_config(config)
    if wanted := rope_scaling.get("attention_factor"):
        # SGLang's YaRN takes no such factor, only a multiple of the usual one.
        usual = 1 + 0.1 * math.log(max(rope_scaling["factor"], 1))
        rope_scaling = rope_scaling | {"attn_factor": wanted / usual, "mscale": None}
    attention = Qwen2Attention(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.attention_head_dim,
        layer_id=layer_id,
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        max_position_embeddings=config.max_position_embeddings,
        quant_config=quant_config,
        prefix=prefix,
    )
    if window := config.attention_window(layer_id):
        attention.attn.sliding_window_size = window - 1  # a layer counts the earlier keys only
    return attention


def _mixer(config: JetNemotronConfig, quant_config: Any, prefix: str) -> JetMixer:
    return JetMixer(
        config.hidden_size,
        config.jet_block,
        column=partial(MergedColumnParallelLinear, quant_config=quant_config),
        row=partial(RowParallelLinear, quant_config=quant_config, reduce_results=False),
        prefix=prefix,
        tp_size=get_parallel().tp_size,
        tp_rank=get_parallel().tp_rank,
    )


class MLP(Qwen2MLP):
    least_fused_tokens = math.inf

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        is_plain = isinstance(self.gate_up_proj, MergedColumnParallelLinear)  # LoRA wraps it
        if len(x) < self.least_fused_tokens or not is_plain:
            return super().forward(x)
        return self.down_proj(fused_swiglu(x, self.gate_up_proj.weight))[0]


class DecoderLayer(nn.Module):
    def __init__(self, config: JetNemotronConfig, layer_id: int, quant_config: Any) -> None:
        super().__init__()
        hidden, prefix = config.hidden_size, f"model.layers.{layer_id}"
        self.layer_id = layer_id
        self.self_attn = (
            _mixer(config, quant_config, f"{prefix}.self_attn")
            if layer_id in config.linear_layer_ids
            else _attention(config, layer_id, quant_config, f"{prefix}.self_attn")
        )
        self.mlp = MLP(
            hidden, config.intermediate_size, config.hidden_act, quant_config, f"{prefix}.mlp"
        )
        self.input_layernorm = RMSNorm(hidden, eps=config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(hidden, eps=config.rms_norm_eps)

    def forward(
        self,
        positions: torch.Tensor,
        hidden: torch.Tensor,
        residual: torch.Tensor | None,
        forward_batch: Any,
        sequences: SequenceBatch,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if residual is None:
            hidden, residual = self.input_layernorm(hidden), hidden
        else:
            hidden, residual = self.input_layernorm(hidden, residual)
        if isinstance(mixer := self.self_attn, JetMixer):
            windows, state = get_attn_backend().linear_attn_backend.states(self.layer_id)
            projected, _ = mixer.in_proj(hidden)
            partial_sum, _ = mixer.o_proj(mixer.mix(projected, windows, state, sequences))
        else:
            partial_sum = self.self_attn(positions, hidden, forward_batch)
        hidden = tensor_model_parallel_all_reduce(partial_sum)
        hidden, residual = self.post_attention_layernorm(hidden, residual)
        return self.mlp(hidden), residual


class Decoder(nn.Module):
    def __init__(self, config: JetNemotronConfig, quant_config: Any) -> None:
        super().__init__()
        self.embed_tokens = VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, prefix="model.embed_tokens"
        )
        layer_ids = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(
            DecoderLayer(config, layer_id, quant_config) for layer_id in layer_ids
        )
        self.norm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)

    def forward(
        self, hidden: torch.Tensor, positions: torch.Tensor, forward_batch: Any
    ) -> torch.Tensor:
        sequences = get_attn_backend().linear_attn_backend.sequences(forward_batch)
        residual = None
        for layer in self.layers:
            hidden, residual = layer(positions, hidden, residual, forward_batch, sequences)
        return self.norm(hidden, residual)[0]


class JetNemotronForCausalLM(nn.Module):
    def __init__(
        self, config: JetNemotronConfig, quant_config: Any = None, prefix: str = ""
    ) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config, quant_config)
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size, prefix="lm_head")
        if config.tie_word_embeddings:
            self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config)
        self.pooler = Pooler(PoolingType.LAST, normalize=True)
        self.loader = CheckpointLoader(config, quantized=quant_config is not None)
        keep_stored_names(self)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def get_attention_sliding_window_size(self) -> int | None:
        """The Triton backend decodes over this many keys, the token's own included."""
        return self.config.sliding_window_size

    def get_hidden_dim(self, module: str, layer_id: int) -> tuple[int, int]:
        """For LoRA: a layer's inputs and outputs, over all ranks."""
        mixer, hidden = self.model.layers[layer_id].self_attn, self.config.hidden_size
        if module == "in_proj":
            sizes = mixer.in_sizes if isinstance(mixer, JetMixer) else []
            return hidden, sum(sizes[: len(IN_PARTS)])
        if module == "o_proj" and isinstance(mixer, JetMixer):
            return mixer.channels * mixer.tp_size, hidden
        return get_default_hidden_dim(module, self.config, layer_id)

    def get_stacked_multiply(self, module: str) -> int:
        """For LoRA: how many of the checkpoint's modules a layer stacks."""
        return len(IN_PARTS) if module == "in_proj" else get_stacked_multiply(module)

    @torch.no_grad()
    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        input_embeds: torch.Tensor | None = None,
        get_embedding: bool = False,
    ) -> Any:
        embedded = self.model.embed_tokens(input_ids) if input_embeds is None else input_embeds
        hidden = self.model(embedded, positions, forward_batch)
        if get_embedding:
            return self.pooler(hidden, forward_batch)
        return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch)

    def load_weights(self, weights: Tensors) -> None:
        self.loader.load(self, weights)
        self.post_load_weights()

    def post_load_weights(self) -> None:
        """SGLang calls this itself after loaders that bypass `load_weights`."""
        self.loader.is_loaded = True
        for module in self.modules():
            if isinstance(module, MLP) and not self.loader.is_quantized:
                module.least_fused_tokens = prepare_swiglu(module.gate_up_proj.weight)
