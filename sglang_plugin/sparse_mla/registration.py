"""The sparse MLA flag: what it accepts, and what it puts in place."""

import json
from copy import deepcopy
from typing import Any

import torch

from sglang_plugin import options
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.compat.sparse_mla import LAUNCHER_HOOKS, WORKER_HOOKS
from sglang_plugin.flags import SPARSE_MLA_BACKEND
from sglang_plugin.platforms.registration import active_device
from sglang_plugin.sparse_mla import speculation
from shared_ops.models.families import family_of

_FLAG = f"--attention-backend {SPARSE_MLA_BACKEND}"

_ALLOWED_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(options.ATTENTION_FIELDS, (None, SPARSE_MLA_BACKEND)),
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
    "rl_on_policy_target": (None,),
    "enable_lora": (None, False),
    "lora_paths": (None, []),
    "model_impl": ("auto", "sglang"),
    # These move pages to another memory, or to another server.
    "disaggregation_mode": ("null",),
    "enable_hierarchical_cache": (False,),
    "hicache_storage_backend": (None,),
    "enable_unified_cache_external_linker": (False,),
    "enable_lmcache": (False,),
    "enable_flexkv": (False,),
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
        return (
            _FLAG if family_of(options.model_config(server_args).hf_config, "sparse_mla") else None
        )
    return None


def configure(server_args: Any) -> None:
    model = options.model_config(server_args)
    check_platform(options.current(server_args).device, model.quantization)
    _settle_config(server_args, model.hf_config)
    plain = ("auto", "bf16", "bfloat16") if model.dtype == torch.bfloat16 else ("auto",)
    # SGLang's name for the 656-byte rows of fp8_ds_mla is fp8_e4m3.
    allowed = {**_ALLOWED_OPTIONS, "kv_cache_dtype": (*plain, "fp8_e4m3")}
    allowed |= speculation.allowed_options(options.current(server_args), model.hf_config)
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
    from sglang_plugin.sparse_mla.model import check_the_models

    apply_hooks(LAUNCHER_HOOKS + WORKER_HOOKS)
    check_the_models()
    register_attention_backend(SPARSE_MLA_BACKEND)(SparseMlaBackend)
    # A backend without a handler gets dense attention in prefill.
    AttentionBackendRegistry.register(SPARSE_MLA_BACKEND, lambda *_: AttnForwardMethod.MLA)


def check_platform(device: str, quantization: str | None) -> None:
    if torch.version.hip or not (device == "cuda" or active_device()):
        found = "ROCm" if torch.version.hip else f"SGLang's {device} platform"
        raise ValueError(
            f"twinhull: {_FLAG} does not support {found}: it runs on CUDA and the twinhull platform"
        )
    # SGLang would load them all, and fail at the first expert.
    if device == "cuda" and quantization == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        raise ValueError(
            f"twinhull: {_FLAG} does not support fp8 weights on this GPU, because SGLang's fp8 "
            "experts need sm89 or newer. Use a bf16 checkpoint, or vLLM"
        )


def _settle_config(server_args: Any, config: Any) -> None:
    """Each worker reads the config anew, so what was completed travels as an override."""
    if not (family := family_of(config, "sparse_mla")):
        raise ValueError(
            f"twinhull: {_FLAG} serves DeepSeek V3.2 and GLM-5 models, which have an indexer; "
            f"this {config.architectures[0]} is not one"
        )
    overrides = json.loads(options.current(server_args).json_model_override_args)
    before = deepcopy(vars(config))
    if faults := family.settle(config, overrides):
        raise ValueError(f"twinhull: {_FLAG} does not support a model with {'; '.join(faults)}")
    overrides |= {
        field: value for field, value in vars(config).items() if before.get(field) != value
    }
    options.decide(server_args, json_model_override_args=json.dumps(overrides))
