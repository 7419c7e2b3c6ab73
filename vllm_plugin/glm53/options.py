"""The options that GLM-5.3-Flash refuses, besides those that every sparse model does."""

from typing import TYPE_CHECKING

from shared_ops.models.glm53.config import stages_without_both_kinds

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def unsupported(config: "VllmConfig") -> list[str]:
    from vllm import envs
    from vllm.distributed.utils import get_pp_indices

    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    text, ranks = model.hf_text_config, config.parallel_config.pipeline_parallel_size
    stages = (range(*get_pp_indices(text.num_hidden_layers, rank, ranks)) for rank in range(ranks))
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    requested = {
        f"--pipeline-parallel-size {ranks} (each stage needs a linear and a sparse layer)": (
            stages_without_both_kinds(text, stages)
        ),
        "--disable-hybrid-kv-cache-manager": scheduler.disable_hybrid_kv_cache_manager,
        "--use-replayssm": cache.use_replayssm,
        "--mm-encoder-only": getattr(model.multimodal_config, "mm_encoder_only", False),
        "decode_backend=latency_specialized": extra.get("decode_backend") == "latency_specialized",
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    return [option for option, is_requested in requested.items() if is_requested]
