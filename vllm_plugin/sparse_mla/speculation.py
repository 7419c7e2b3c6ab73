"""Speculative decoding: which kinds the backend serves, and the MTP layer's config."""

from copy import deepcopy
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

DRAFT_ARCHITECTURE = "DeepseekV32MTPModel"

_METHODS = ("mtp", "ngram", "ngram_gpu")
_DRAFTS_OWN = (
    "architectures",
    "model_type",
    "max_position_embeddings",
    "index_share_for_mtp_iteration",
)


def unsupported(config: "VllmConfig") -> list[str]:
    if (spec := config.speculative_config) is None:
        return []
    target, parallel, is_mtp = config.model_config, config.parallel_config, spec.method == "mtp"
    layers = getattr(target.hf_config, "num_nextn_predict_layers", 0)
    requested = {
        f"method {spec.method} (use mtp or ngram)": spec.method not in _METHODS,
        "a model other than the checkpoint itself": (
            is_mtp and spec.model not in (target.model, target.model_weights)
        ),
        f"num_nextn_predict_layers={layers} (it needs 1)": is_mtp and layers != 1,
        "its own attention_backend": spec.attention_backend is not None,
        "its own kv_cache_dtype": spec.kv_cache_dtype is not None,
        "its own draft_decode_context_parallel_size": spec.draft_decode_context_parallel_size
        not in (None, parallel.decode_context_parallel_size),
        "enable_adaptive_verification": spec.enable_adaptive_verification,
        "use_local_argmax_reduction": spec.use_local_argmax_reduction,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
    }
    return [f"--speculative-config with {what}" for what, found in requested.items() if found]


def settle_draft(config: "VllmConfig") -> None:
    """vLLM reads the checkpoint's config a second time for its MTP layer."""
    if (spec := config.speculative_config) is None or spec.method != "mtp":
        return
    for field, value in vars(config.model_config.hf_config).items():
        if field not in _DRAFTS_OWN:
            setattr(spec.draft_model_config.hf_config, field, deepcopy(value))
