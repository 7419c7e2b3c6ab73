"""The options that DeepSeek V4 cannot take, besides those that no sparse model can."""

from typing import TYPE_CHECKING

from shared_ops.models.v4.config import FP8_BLOCK

if TYPE_CHECKING:
    from vllm.config import VllmConfig

BLOCK_TOKENS = 256  # which makes an index page of 64 keys


def unsupported(config: "VllmConfig") -> list[str]:
    """For a settled config."""
    from vllm import envs
    from vllm.config.kernel import MEGA_MOE_BACKENDS

    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    ranks, groups = parallel.tensor_parallel_size, model.hf_config.o_groups
    is_quantized = bool(getattr(model.hf_config, "quantization_config", None))
    scheduler, moe_backend = config.scheduler_config, config.kernel_config.moe_backend
    requested = {
        f"--block-size {cache.block_size} (use {BLOCK_TOKENS})": (
            cache.user_specified_block_size and cache.block_size != BLOCK_TOKENS
        ),
        f"--tensor-parallel-size {ranks} (it must divide o_groups, {groups})": groups % ranks,
        f"--tensor-parallel-size {ranks} (it cuts the shared expert's fp8 blocks)": (
            is_quantized and model.hf_config.moe_intermediate_size % (ranks * FP8_BLOCK)
        ),
        f"--quantization {model.quantization}": (
            model.quantization != ("deepseek_v4_fp8" if is_quantized else None)
        ),
        "--quantization-config": model.quantization_config is not None,
        f"--moe-backend {moe_backend}": moe_backend in MEGA_MOE_BACKENDS,
        "--enable-eplb": parallel.enable_eplb,
        "--enable-ep-weight-filter": parallel.enable_ep_weight_filter,
        "--enable-prompt-embeds (its first layers route by token id)": model.enable_prompt_embeds,
        "--disable-hybrid-kv-cache-manager": scheduler.disable_hybrid_kv_cache_manager,
        "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb > 0,
        "--offload-group-size": config.offload_config.prefetch.offload_group_size > 0,
        "--enable-sleep-mode": model.enable_sleep_mode,
        f"--runner {model.runner_type}": model.runner_type != "generate",
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    return [option for option, found in requested.items() if found]
