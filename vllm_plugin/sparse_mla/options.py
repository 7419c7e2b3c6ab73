"""The models and options that the backend serves. Anything else is refused at start-up."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from shared_ops.models.families import DEEPSEEK_V32, GLM_5, families, family_of
from shared_ops.models.sparse.config import shares_topk
from vllm_plugin import cache_layouts, discovery, names
from vllm_plugin.sparse_mla import connectors, speculation

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8_ds_mla")
PAGE_MULTIPLE = 16

_FP8_ALIASES = ("fp8", "fp8_e4m3")  # as vLLM's FlashMLA backend reads them
# Kept on the transformers config, which every worker receives.
_CONFIGURED = "twinhull_sparse_mla"
# The other families' caches and layers differ, so each of `_serving_features` needs its own work.
_HAVE_SERVING_FEATURES = (DEEPSEEK_V32, GLM_5)
# By model type, a function that names the other options which such a family refuses.
_FAMILY_OPTIONS = {
    "deepseek_v4": "vllm_plugin.v4.options:unsupported",
    "glm5_next": "vllm_plugin.glm53.options:unsupported",
}


def is_configured(model: "ModelConfig") -> bool:
    return getattr(model.hf_config, _CONFIGURED, False)


def configure(config: "VllmConfig") -> None:
    """Claims the model for our backend, or raises with everything that stands in the way."""
    if is_configured(config.model_config) and config.cache_config.num_gpu_blocks:
        return  # `vllm serve` asks again once the caches exist, when the block size has changed
    if config.cache_config.cache_dtype in _FP8_ALIASES:
        config.cache_config.cache_dtype = "fp8_ds_mla"
    if refused := _unsupported_model(config) or _unsupported_options(config):
        raise ValueError(f"{names.SPARSE_MLA_BACKEND} does not support {'; '.join(refused)}")
    setattr(config.model_config.hf_config, _CONFIGURED, True)
    speculation.settle_draft(config)


def platform_refusal() -> str | None:
    from vllm.platforms import current_platform

    if current_platform.is_cuda() or discovery.is_ours(current_platform):
        return None
    return f"{type(current_platform).__name__}: it runs on CUDA and twinhull's CPU platform"


def _unsupported_model(config: "VllmConfig") -> list[str]:
    if refusal := platform_refusal():
        return [refusal]
    model = config.model_config
    if not (family := family_of(model.hf_config, "sparse_mla")):
        served = (name for family in families("sparse_mla") for name in family.architectures)
        return [f"{model.architecture}: it serves {' and '.join(served)}"]
    overridden = model.hf_overrides if isinstance(model.hf_overrides, dict) else ()
    return family.settle(model.hf_config, overridden)


def _unsupported_options(config: "VllmConfig") -> list[str]:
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
        # Hits end on pages. One inside a pool would find none of that pool's tokens.
        "--prefix-match-unit": cache.prefix_match_unit is not None,
        "--pipeline-parallel-size above the number of layers": (
            parallel.pipeline_parallel_size > model.hf_text_config.num_hidden_layers
        ),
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
    refused = [option for option, is_requested in requested.items() if is_requested]
    family = family_of(model.hf_config, "sparse_mla")
    assert family
    refused += cache_layouts.unsupported(family)
    if family not in _HAVE_SERVING_FEATURES:
        own = _serving_features(config)
        if unsupported := _FAMILY_OPTIONS.get(family.model_type):
            own += resolve_name(unsupported)(config)
        return refused + [f"{option} with {family.name}" for option in own]
    checks = speculation.unsupported, connectors.unsupported, _unsupported_combinations
    return refused + [option for check in checks for option in check(config)]


def _unsupported_combinations(config: "VllmConfig") -> list[str]:
    parallel, lora = config.parallel_config, config.lora_config
    shares_keys = parallel.decode_context_parallel_size > 1
    requested = {
        "--fully-sharded-loras": lora and lora.fully_sharded_loras,
        "--enable-lora with --speculative-config": lora and config.speculative_config,
        "--enable-lora with --decode-context-parallel-size": lora and shares_keys,
        # The experts' layers then see a part of the batch, and adapters are mapped to the whole.
        "--enable-lora with data, tensor and expert parallelism all at once": (
            lora and parallel.use_sequence_parallel_moe
        ),
        # Connectors regroup the ranks' shares by rows, which an index page does not have.
        "--decode-context-parallel-size with a KV connector": (
            shares_keys and connectors.is_requested(config)
        ),
        # Each rank has its own part of the top-k, and vLLM sends a stage one copy for all ranks.
        "--decode-context-parallel-size with a pipeline stage that begins at a layer without an "
        "indexer (move the cut with VLLM_PP_LAYER_PARTITION)": (
            shares_keys and _a_stage_receives_its_topk(config)
        ),
    }
    return [option for option, is_requested in requested.items() if is_requested]


def _a_stage_receives_its_topk(config: "VllmConfig") -> bool:
    from vllm.distributed.utils import get_pp_indices

    model, stages = config.model_config.hf_config, config.parallel_config.pipeline_parallel_size
    layers = (get_pp_indices(model.num_hidden_layers, stage, stages) for stage in range(1, stages))
    return any(shares_topk(model, first) for first, _ in layers)


def _serving_features(config: "VllmConfig") -> list[str]:
    parallel = config.parallel_config
    requested = {
        "--speculative-config": config.speculative_config is not None,
        "--enable-lora": config.lora_config is not None,
        "--kv-transfer-config": config.kv_transfer_config is not None,
        "--kv-offloading-size": config.cache_config.kv_offloading_size is not None,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
    }
    return [option for option, is_requested in requested.items() if is_requested]
