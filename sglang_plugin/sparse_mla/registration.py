"""The sparse MLA flag: what it accepts, and what it puts in place."""

from typing import Any

import torch

from sglang_plugin import options
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.compat.sparse_mla import LAUNCHER_HOOKS, WORKER_HOOKS
from sglang_plugin.flags import SPARSE_MLA_BACKEND
from sglang_plugin.platforms.registration import active_device

_FLAG = f"--attention-backend {SPARSE_MLA_BACKEND}"
_ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV3ForCausalLM")

_ALLOWED_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(options.ATTENTION_FIELDS, (None, SPARSE_MLA_BACKEND)),
    "speculative_algorithm": (None,),
    "dsa_prefill_backend": (None,),
    "dsa_decode_backend": (None,),
    "dcp_size": (1,),
    "enable_prefill_cp": (False,),
    "enable_dsa_cache_layer_split": (False,),
    "enable_kv_cache_sharding": (False,),
    "enable_unified_memory": (False,),
    "enable_hisparse": (False,),
    "enable_fp4_indexer": (False,),
    "enable_dsa_fp4_indexer": (False,),
    "enable_flashindexer": (False,),
    "enable_return_indexer_topk": (False,),
    "indexer_kv_cache_dtype": (None,),
    "enable_two_batch_overlap": (False,),
    "enable_deterministic_inference": (False,),
}

# The config fields that SGLang's own indexer and attention read, and the values that ours honour.
_ALLOWED_CONFIG: dict[str, tuple[Any, ...]] = {
    "kv_lora_rank": (512,),
    "qk_rope_head_dim": (64,),
    "index_head_dim": (128,),
    "index_rope_dim": (None, 64),
    "index_kpool": (None, 1),
    "index_k_norm_type": (None, "layer"),
    "index_init_tokens": (None, 0),
    "index_local_tokens": (None, 0),
    "indexer_ssmax_scaling": (None, False),
    "mla_nope": (None, False),
    "learnable_sink": (None, False),
}


def declare() -> None:
    from sglang.srt.arg_groups.choices import add_attention_backend_choices

    add_attention_backend_choices([SPARSE_MLA_BACKEND])


def request(server_args: Any) -> str | None:
    named = {getattr(server_args, field) for field in options.ATTENTION_FIELDS}
    if SPARSE_MLA_BACKEND in named:
        return _FLAG
    # SGLang's own sparse backend cannot run on our platform.
    if named == {None} and active_device() and options.architectures(server_args):
        return _FLAG if _has_indexer(options.model_config(server_args).hf_config) else None
    return None


def configure(server_args: Any) -> None:
    model = options.model_config(server_args)
    _check_model(model.hf_config)
    plain = ("auto", "bf16", "bfloat16") if model.dtype == torch.bfloat16 else ("auto",)
    # SGLang's name for the 656-byte rows of fp8_ds_mla is fp8_e4m3.
    allowed = {**_ALLOWED_OPTIONS, "kv_cache_dtype": (*plain, "fp8_e4m3")}
    options.decide(
        server_args, attention_backend=server_args.attention_backend or SPARSE_MLA_BACKEND
    )
    options.refuse_options(server_args, _FLAG, allowed)
    options.keep_only_decode_graphs(server_args, _FLAG)
    if model.dtype == torch.float32:  # only the reference operators take it
        options.disable_graphs(server_args, f"{_FLAG} in float32", "decode")
    apply_hooks(LAUNCHER_HOOKS)


def install() -> None:
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.models.deepseek_common.attention_backend_handler import (
        AttentionBackendRegistry,
        AttnForwardMethod,
    )

    from sglang_plugin.sparse_mla.backend import SparseMlaBackend

    apply_hooks(LAUNCHER_HOOKS + WORKER_HOOKS)
    register_attention_backend(SPARSE_MLA_BACKEND)(SparseMlaBackend)
    # A backend without a handler gets dense attention in prefill.
    AttentionBackendRegistry.register(SPARSE_MLA_BACKEND, lambda *_: AttnForwardMethod.MLA)


def _has_indexer(config: Any) -> bool:
    return config.architectures[0] in _ARCHITECTURES and bool(getattr(config, "index_topk", None))


def _check_model(config: Any) -> None:
    if not _has_indexer(config):
        raise ValueError(
            f"twinhull: {_FLAG} serves DeepSeek V3.2 and GLM-5 models, which have an indexer; "
            f"this {config.architectures[0]} is not one"
        )
    for field, values in _ALLOWED_CONFIG.items():
        if (value := getattr(config, field, None)) not in values:
            raise ValueError(f"twinhull: {_FLAG} does not support a model with {field}={value!r}")
