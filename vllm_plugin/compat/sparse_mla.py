"""Putting twinhull's indexer into vLLM's sparse models, only when its backend is chosen."""

import pkgutil
from collections.abc import Callable
from typing import Any

from vllm_plugin import names
from vllm_plugin.compat.graphs import split_graphs_at
from vllm_plugin.compat.patch import Patch
from vllm_plugin.sparse_mla import choice, options


def _configure_first(verify: Callable[[Any], None]) -> Callable[[Any], None]:
    def try_verify_and_update_config(self: Any) -> None:
        if not choice.choose_backend(self):
            return verify(self)
        options.configure(self)
        split_graphs_at(f"twinhull::{names.INDEXER_OP}")
        cache_dtype = self.cache_config.cache_dtype
        verify(self)
        if self.cache_config.cache_dtype not in options.CACHE_DTYPES:
            # vLLM's default for GLM on sm100 is an fp8 format of its own backends.
            self.cache_config.cache_dtype = cache_dtype

    return try_verify_and_update_config


def _resolve_to_our_model(resolve: Callable[..., Any]) -> Callable[..., Any]:
    def resolve_model_cls(self: Any, architectures: Any, model_config: Any) -> tuple[type, str]:
        if not options.is_configured(model_config):
            return resolve(self, architectures, model_config)
        model = pkgutil.resolve_name("vllm_plugin.sparse_mla.model:SparseMLAForCausalLM")
        return model, model_config.architecture

    return resolve_model_cls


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
PATCHES = [CONFIGURE, USE_OUR_MODEL, USE_OUR_INDEXER]
