"""Putting twinhull's layers into vLLM's GLM-5.3-Flash, only when its backend is chosen."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

from vllm_plugin.compat.patch import Patch
from vllm_plugin.compat.sparse_mla import USE_OUR_LAYER

_MODEL = "vllm.models.glm5next.common.model"


def _ours(name: str) -> Any:
    return resolve_name(f"vllm_plugin.glm53.{name}")


def _build_with_the_whole_config(vllm_config: Any, *, prefix: str, **text_part: Any) -> Any:
    return resolve_name(f"{_MODEL}:Glm5NextForCausalLM")(vllm_config=vllm_config, prefix=prefix)


def _norm_and_turn(
    qkv: Any,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Any,
    k_weight: Any,
    cos_sin_cache: Any,
    is_neox: bool,
    position_ids: Any,
) -> None:
    from torch.nn.functional import rms_norm
    from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

    q, k, _ = qkv.unflatten(1, (-1, head_dim)).split([num_heads_q, num_heads_k, num_heads_v], 1)
    cos, sin = cos_sin_cache[position_ids].float().chunk(2, -1)
    for heads, weight in ((q, q_weight), (k, k_weight)):
        normed = rms_norm(heads.float(), (head_dim,), weight.float(), eps)
        heads.copy_(ApplyRotaryEmb.forward_static(normed, cos, sin, is_neox))


def _with_our_backend(attention: Callable[..., Any]) -> Callable[..., Any]:
    return partial(attention, attn_backend=_ours("attention:RopelessBackend"))


WHILE_BUILDING = (
    Patch(
        target=f"{_MODEL}:init_vllm_registered_model",
        parameters=("vllm_config", "prefix", "hf_config", "architectures"),
        replace=lambda _: _build_with_the_whole_config,
        reason="The language model would get a config of its own, which names no family of ours.",
        removable_when="vLLM's model takes the class of its language model.",
    ),
    Patch(
        target=f"{_MODEL}:Glm5NextDecoderLayer",
        parameters=(
            *("vllm_config", "config", "layer_idx", "prefix"),
            *("topk_indices_buffer", "is_mtp_layer", "kwargs"),
        ),
        replace=lambda _: _ours("layers:DecoderLayer"),
        reason="vLLM's mHC needs TileLang and bf16, and its layers cannot end a pipeline stage.",
        removable_when="vLLM's model takes the class of its layers.",
    ),
    Patch(
        target="vllm.models.glm5next.common.attention:Indexer",
        parameters=(
            *("vllm_config", "config", "hidden_size", "q_lora_rank"),
            *("quant_config", "cache_config", "topk_indices_buffer", "prefix"),
        ),
        replace=lambda _: _ours("indexer:PooledIndexer"),
        reason="vLLM's indexer needs DeepGEMM and Triton's fp8, and chunks that start a pool.",
        removable_when="vLLM's sparse models take their indexer from the attention backend.",
    ),
    replace(
        USE_OUR_LAYER,
        target="vllm.models.glm5next.common.attention:MultiHeadLatentAttentionWrapper",
    ),
    Patch(
        target="vllm.model_executor.layers.mla:MLAAttention",
        parameters=(
            *("num_heads", "scale", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
            *("q_lora_rank", "kv_lora_rank", "kv_b_proj", "dcp_q_replicate", "cache_config"),
            *("quant_config", "prefix", "attn_backend", "use_sparse", "indexer"),
            *("topk_indices_buffer", "index_group_builder", "non_causal_multi_token_decode"),
            *("shardq_eligible", "sliding_window", "prefill_backend_cls"),
            *("kv_sharing_target_layer_name", "extra_impl_args"),
        ),
        replace=_with_our_backend,
        reason="This model's rows and block sizes differ from those of the backend's other models.",
        removable_when="vLLM's MLA wrapper passes a backend on.",
    ),
)
USE_PLAIN_LINEAR_ATTENTION = Patch(
    target=f"{_MODEL}:Glm5NextLinearAttention",
    parameters=("config", "vllm_config", "prefix"),
    replace=lambda _: _ours("layers:PlainLinearAttention"),
    reason="vLLM's linear attention is in Triton. Held while a CPU or float32 model is built.",
    removable_when="That layer has a PyTorch path.",
)
TURN_PATCHES_IN_TORCH = Patch(
    target="vllm._custom_ops:fused_qk_norm_rope",
    parameters=(
        *("qkv", "num_heads_q", "num_heads_k", "num_heads_v", "head_dim", "eps", "q_weight"),
        *("k_weight", "cos_sin_cache", "is_neox", "position_ids", "forced_token_heads_per_warp"),
    ),
    replace=lambda _: _norm_and_turn,
    reason="The vision tower calls this CUDA kernel on any device. For a CPU or float32 model.",
    removable_when="The tower has a PyTorch path.",
)
PATCHES = [*WHILE_BUILDING, USE_PLAIN_LINEAR_ATTENTION, TURN_PATCHES_IN_TORCH]
