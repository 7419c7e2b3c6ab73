"""The models and options that the backend serves. Anything else is refused at start-up."""

from typing import TYPE_CHECKING, Any

from vllm_plugin import discovery, names

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8_ds_mla")
PAGE_MULTIPLE = 16

_FP8_ALIASES = ("fp8", "fp8_e4m3")  # as vLLM's FlashMLA backend reads them
_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
# Kept on the transformers config, which every worker receives.
_CONFIGURED = "twinhull_sparse_mla"


def is_configured(model: "ModelConfig") -> bool:
    return getattr(model.hf_config, _CONFIGURED, False)


def configure(config: "VllmConfig") -> None:
    """Claims the model for our backend, or raises with everything that stands in the way."""
    if config.cache_config.cache_dtype in _FP8_ALIASES:
        config.cache_config.cache_dtype = "fp8_ds_mla"
    if refused := _unsupported_model(config) or _unsupported_options(config):
        raise ValueError(f"{names.SPARSE_MLA_BACKEND} does not support {'; '.join(refused)}")
    setattr(config.model_config.hf_config, _CONFIGURED, True)


def platform_refusal() -> str | None:
    from vllm.platforms import current_platform

    if current_platform.is_cuda() or discovery.is_ours(current_platform):
        return None
    return f"{type(current_platform).__name__}: it runs on CUDA and twinhull's CPU platform"


def _unsupported_model(config: "VllmConfig") -> list[str]:
    if refusal := platform_refusal():
        return [refusal]
    model = config.model_config
    if model.architecture not in ARCHITECTURES:
        return [f"{model.architecture}: it serves {' and '.join(ARCHITECTURES)}"]
    return [
        f"{field}={found} (it needs {size})"
        for field, size in _SIZES.items()
        if (found := getattr(model.hf_config, field, None)) != size
    ] + _sharing_faults(model.hf_config, config.parallel_config.pipeline_parallel_size)


def _sharing_faults(hf_config: Any, stages: int) -> list[str]:
    """Cases in which vLLM would attend over a selection that no indexer, or the wrong one, made."""
    from vllm.distributed.utils import get_pp_indices

    layers = hf_config.num_hidden_layers
    shares = [_shares_topk(hf_config, layer) for layer in range(layers)]
    # The user may share more layers than the checkpoint does, but not fewer.
    declared = getattr(hf_config, "indexer_types", None) or []
    if any(kind == "shared" and not shared for kind, shared in zip(declared, shares, strict=False)):
        pattern = "".join(kind[0].upper() for kind in declared)
        return [
            "indexer_types that vLLM would ignore: pass "
            f'--hf-overrides \'{{"index_topk_pattern": "{pattern}"}}\''
        ]
    if shares[0]:
        return ["an index_topk_pattern whose first layer has no indexer"]
    firsts = (get_pp_indices(layers, stage, stages)[0] for stage in range(stages))
    return [
        f"--pipeline-parallel-size {stages} with a stage that starts at layer {first}, which "
        "shares an earlier layer's top-k (move the boundary with VLLM_PP_LAYER_PARTITION)"
        for first in firsts
        if first < layers and shares[first]
    ]


def _shares_topk(hf_config: Any, layer: int) -> bool:
    """As vLLM's model reads the config."""
    if (pattern := getattr(hf_config, "index_topk_pattern", None)) is not None:
        return layer < len(pattern) and pattern[layer] == "S"
    since_offset = max(layer + 1 - getattr(hf_config, "index_skip_topk_offset", 2), 0)
    return since_offset % getattr(hf_config, "index_topk_freq", 1) != 0


def _unsupported_options(config: "VllmConfig") -> list[str]:
    import torch
    from vllm.platforms import current_platform

    model, cache = config.model_config, config.cache_config
    attention, parallel = config.attention_config, config.parallel_config
    requested = {
        f"--kv-cache-dtype {cache.cache_dtype} (use auto or fp8_ds_mla)": (
            cache.cache_dtype not in CACHE_DTYPES
        ),
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        f"--block-size {cache.block_size} (use a multiple of {PAGE_MULTIPLE})": (
            cache.block_size % PAGE_MULTIPLE
        ),
        "--dtype float32 on a GPU without --enforce-eager": (
            model.dtype == torch.float32 and current_platform.is_cuda() and not model.enforce_eager
        ),
        "--speculative-config": config.speculative_config is not None,
        "--enable-lora": config.lora_config is not None,
        "--kv-transfer-config": config.kv_transfer_config is not None,
        "--kv-offloading-size": cache.kv_offloading_size is not None,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo or --ubatch-size": parallel.use_ubatching,
        "--model-impl transformers": model.model_impl == "transformers",
        "--attention-config.backend_per_kind": attention.backend_per_kind,
        "--attention-config.hisparse_config": attention.hisparse_config is not None,
        "--attention-config.use_non_causal": attention.use_non_causal,
        f"--attention-config.indexer_kv_dtype {attention.indexer_kv_dtype}": (
            attention.indexer_kv_dtype not in ("auto", *_FP8_ALIASES)
        ),
        "VLLM_MLA_DISABLE": not model.use_mla,
    }
    return [option for option, is_requested in requested.items() if is_requested]
