"""Putting twinhull's indexer into vLLM's sparse models, only when its backend is chosen."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from vllm_plugin import names
from vllm_plugin.compat.graphs import run_the_reference_eagerly, split_graphs_at
from vllm_plugin.compat.patch import Patch
from vllm_plugin.sparse_mla import choice, options, speculation

# By model type, the families that have a model of their own.
_MODELS = {
    "deepseek_v4": "vllm_plugin.v4.model:DeepseekV4",
    "glm5_next": "vllm_plugin.glm53.model:Glm53ForConditionalGeneration",
}


def _configure_first(verify: Callable[[Any], None]) -> Callable[[Any], None]:
    def try_verify_and_update_config(self: Any) -> None:
        _forget_resolved_models()
        if not choice.choose_backend(self):
            return verify(self)
        options.configure(self)
        for op in (names.INDEXER_OP, names.LATENT_OP):
            split_graphs_at(f"twinhull::{op}")
        dtype = self.model_config.dtype
        reason = "its kernels take 16-bit queries" if dtype.itemsize > 2 else None
        run_the_reference_eagerly(self, names.SPARSE_MLA_BACKEND, reason)
        cache_dtype = self.cache_config.cache_dtype
        verify(self)
        if self.cache_config.cache_dtype not in options.CACHE_DTYPES:
            # vLLM's default for GLM on sm100 is an fp8 format of its own backends.
            self.cache_config.cache_dtype = cache_dtype

    return try_verify_and_update_config


def _forget_resolved_models() -> None:
    """vLLM remembers a model's class whatever the backend, and looks early for one with a tower."""
    if loader := sys.modules.get("vllm.model_executor.model_loader.utils"):
        loader._MODEL_ARCH_BY_HASH.clear()


def _resolve_to_our_model(resolve: Callable[..., Any]) -> Callable[..., Any]:
    def resolve_model_cls(self: Any, architectures: Any, model_config: Any) -> tuple[type, str]:
        if not options.is_configured(model_config):
            return resolve(self, architectures, model_config)
        is_draft = model_config.architecture == speculation.DRAFT_ARCHITECTURE
        name = "SparseMLADraft" if is_draft else "SparseMLAForCausalLM"
        path = _MODELS.get(
            model_config.hf_config.model_type, f"vllm_plugin.sparse_mla.model:{name}"
        )
        return pkgutil.resolve_name(path), model_config.architecture

    return resolve_model_cls


def _expect_every_tensor(reload: Callable[..., None]) -> Callable[..., None]:
    def reload_model(
        self: Any, vllm_config: Any, model_config: Any, model: Any, **how: Any
    ) -> None:
        if not options.is_configured(model_config):
            return reload(self, vllm_config, model_config, model, **how)
        model.checked_load.whole = True
        try:
            reload(self, vllm_config, model_config, model, **how)
        finally:
            model.checked_load.whole = False

    return reload_model


def _refuse_skipped_indexers(create: Callable[[Any], None]) -> Callable[[Any], None]:
    def _create_lora_modules(self: Any) -> None:
        create(self)
        indexer = pkgutil.resolve_name("vllm_plugin.sparse_mla.indexer:Indexer")
        for path, module in self.model.named_modules():
            if isinstance(module, indexer):
                layers = {f"{path}.{name}" for name, _ in module.named_children()}
                self.unsupported_lora_modules |= layers - self.modules.keys()

    return _create_lora_modules


CONFIGURE = Patch(
    target="vllm.config.vllm:VllmConfig.try_verify_and_update_config",
    parameters=("self",),
    replace=_configure_first,
    reason="Options must be checked, and graphs split at our indexer, before workers start.",
    removable_when="An attention backend can check and update the engine's configuration.",
)
USE_OUR_MODEL = Patch(
    target="vllm.model_executor.models.registry:_ModelRegistry.resolve_model_cls",
    parameters=("self", "architectures", "model_config"),
    replace=_resolve_to_our_model,
    reason=(
        "vLLM's CUDA model calls DeepGEMM directly, and registering another class for the "
        "architecture would replace it for every backend."
    ),
    removable_when="vLLM's sparse models take their indexer from the attention backend.",
)
USE_OUR_INDEXER = Patch(
    target="vllm.model_executor.models.deepseek_v2:Indexer",
    parameters=(
        "vllm_config",
        "config",
        "hidden_size",
        "q_lora_rank",
        "quant_config",
        "cache_config",
        "topk_indices_buffer",
        "prefix",
        "is_inplace_rope",
    ),
    replace=lambda _: pkgutil.resolve_name("vllm_plugin.sparse_mla.indexer:Indexer"),
    reason="vLLM's indexer refuses to be built without DeepGEMM. Held while our model is built.",
    removable_when="vLLM's sparse models take their indexer from the attention backend.",
)
USE_OUR_LAYER = Patch(
    target="vllm.model_executor.models.deepseek_v2:MultiHeadLatentAttentionWrapper",
    parameters=(
        *("hidden_size", "num_heads", "scale", "qk_nope_head_dim", "qk_rope_head_dim"),
        *("v_head_dim", "q_lora_rank", "kv_lora_rank", "mla_modules", "cache_config"),
        *("quant_config", "prefix", "skip_topk", "non_causal_multi_token_decode"),
        *("allow_short_prefill_indexer_scoring_skip", "fuse_qkv_rmsnorm", "shardq_eligible"),
    ),
    replace=lambda _: pkgutil.resolve_name("vllm_plugin.sparse_mla.layer:SparseLayer"),
    reason=(
        "vLLM's layer launches a kernel for each norm, rope and copy, and registering another "
        "would replace it for every model. Held while our model is built."
    ),
    removable_when="vLLM's sparse models take their layer from the attention backend.",
)
CHECK_RELOADS = Patch(
    target="vllm.model_executor.model_loader.base_loader:BaseModelLoader.reload_model",
    parameters=("self", "vllm_config", "model_config", "model", "is_checkpoint_format"),
    replace=_expect_every_tensor,
    reason="A model cannot tell a reload from disk, which must be whole, from a partial update.",
    removable_when="vLLM refuses a reloaded checkpoint that lacks a tensor.",
)
SKIP_BF16_ROUTER = Patch(
    target=(
        "vllm.model_executor.layers.fused_moe.router.gate_linear:"
        "GateLinear._register_sm90_bf16x3_warmup"
    ),
    parameters=("self",),
    replace=lambda _: lambda self: None,
    reason=(
        "A float32 router imports CUTLASS to warm up a kernel for bf16 inputs, which a float32 "
        "model never has. Held while such a model is built."
    ),
    removable_when="vLLM's router looks at the model's dtype.",
)
CHECK_ADAPTERS = Patch(
    target="vllm.lora.model_manager:LoRAModelManager._create_lora_modules",
    parameters=("self",),
    replace=_refuse_skipped_indexers,
    reason="vLLM drops an adapter's weights for the layers that --lora-target-modules leaves out.",
    removable_when="vLLM refuses such an adapter.",
)
PATCHES = [
    CONFIGURE,
    USE_OUR_MODEL,
    USE_OUR_INDEXER,
    USE_OUR_LAYER,
    CHECK_RELOADS,
    SKIP_BF16_ROUTER,
    CHECK_ADAPTERS,
]
