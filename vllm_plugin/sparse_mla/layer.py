"""The attention layer around vLLM's projections: one launch of glue for each of its two caches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.utils.multi_stream_utils import maybe_execute_in_parallel
from vllm.utils.torch_utils import aux_stream

from shared_ops.runtime.torch_ops import opaque_op
from vllm_plugin import names


class SparseLayer(MultiHeadLatentAttentionWrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, self._stream = get_current_vllm_config(), aux_stream()
        graphed = config.compilation_config.max_cudagraph_capture_size
        # Adapters run on vLLM's second stream themselves.
        self._most_forked = graphed if graphed and not config.lora_config else 0
        self.mla_attn.impl.outer = self
        # vLLM's profiler would keep 4 GiB from the cache for a dense prefill that never runs.
        self.mla_attn._chunked_prefill_workspace_size = 0
        if self.indexer is not None:
            self.indexer.follow(self.indexer_rope_emb, self.mla_attn.layer_name)

    def forward(
        self, positions: torch.Tensor, hidden_states: torch.Tensor, llama_4_scaling: None = None
    ) -> torch.Tensor:
        latents = partial(self._latents, hidden_states)
        if self.indexer is None or self.skip_topk:
            q_latent, rows = latents()
            q = self._queries(q_latent, rows, positions)
        else:
            both = partial(self._side_by_side, positions.shape[0])
            (q_latent, rows), keys = both(
                latents, partial(self.indexer.project_keys, hidden_states)
            )
            _, q = both(
                partial(self.indexer, q_latent, keys, positions),
                partial(self._queries, q_latent, rows, positions),
            )
        # Given prepared queries, vLLM's layer writes no row, and only slices the first three.
        shape = q.shape[0], self.num_heads * self.v_head_dim
        attended = self.mla_attn(q, rows, rows, output_shape=shape, mqa_q_prepared=q)
        return self.o_proj(attended)[0]

    def _latents(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        both = self.fused_qkv_a_proj(hidden_states)[0]
        return self.q_a_layernorm(both[:, : self.q_lora_rank]), both[:, self.q_lora_rank :]

    def _queries(
        self, q_latent: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        q = self.q_b_proj(q_latent)[0].unflatten(1, (-1, self.qk_head_dim))
        out = q.new_empty((*q.shape[:2], rows.shape[1]))
        _prepare(q, rows, positions, out, self.mla_attn.layer_name)
        return out

    @property
    def key_weights(self) -> torch.Tensor:
        return self.mla_attn.W_UK_T_dcp_qrep if self.dcp_q_replicate else self.mla_attn.W_UK_T

    def _side_by_side(
        self, tokens: int, first: Callable[[], Any], second: Callable[[], Any]
    ) -> tuple[Any, Any]:
        """A decode step's kernels leave most of the GPU idle, and a fork is free in a graph."""
        if torch.compiler.is_compiling() or tokens > self._most_forked:
            return first(), second()
        events = torch.cuda.Event(), torch.cuda.Event()
        return maybe_execute_in_parallel(first, second, *events, self._stream)


@opaque_op(names.LATENT_OP, mutates=("out",))
def _prepare(
    q: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor, out: torch.Tensor, name: str
) -> None:
    """Reads the step's slots, which stay at one address, so a graph may hold it."""
    _, attention, cache, slots = get_attention_context(name)
    if slots is not None and cache.numel():  # otherwise a dummy run, which attends to nothing
        tokens = slice(min(len(slots), len(q)))  # either may be padded
        layer = attention.impl.outer
        attention.impl.attention.prepare(
            *(layer, q[tokens], layer.key_weights, rows[tokens], positions[tokens]),
            *(cache, slots[tokens], out[tokens]),
        )
    if hasattr(attention.kv_b_proj, "apply_mla_absorbed_kv_b_lora"):
        _add_adapters(q, out, name)


@eager_break_during_capture
def _add_adapters(q: torch.Tensor, out: torch.Tensor, name: str) -> None:
    batch, attention, _, _ = get_attention_context(name)
    if batch is not None:
        count, (_, nope, latent) = batch.num_actual_tokens, attention.W_UK_T.shape
        by_head = q[:count, :, :nope].transpose(0, 1)
        attention._apply_lora_projection(by_head, out[:count, :, :latent], is_query=True)
