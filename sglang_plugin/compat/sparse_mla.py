"""Taking SGLang's DeepSeek sparse attention off DeepGEMM and FlashMLA."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang_plugin.compat.hooks import around
from sglang_plugin.flags import SPARSE_MLA_BACKEND


@around("arg_groups.overrides:_dsa_kv_cache_dtype_default", "view")
def keep_the_cache_dtype(resolve: Callable[[Any], dict], view: Any) -> dict:
    """SGLang asks CUDA which cache its own kernels want, and forces bf16 or fp8 on any model.

    Remove when this pass runs only for SGLang's `dsa` backend.
    """
    return {} if view.attention_backend == SPARSE_MLA_BACKEND else resolve(view)


@around("arg_groups.overrides:_dsa_split_backend_resolution", "view")
def choose_no_dsa_kernels(resolve: Callable[[Any], dict], view: Any) -> dict:
    """SGLang asks CUDA which kernels to use, and on Blackwell they change the fp8 row layout.

    Remove when this pass runs only for SGLang's `dsa` backend.
    """
    return {} if view.attention_backend == SPARSE_MLA_BACKEND else resolve(view)


@around("layers.attention.dsa.dsa_fp4_indexer:dsa_indexer_cls")
def use_our_indexer(stock_class: Callable[[], type]) -> type:
    """The stock indexer needs DeepGEMM, and only out-of-tree platforms may override its forward.

    Applied only in workers of our backend. Remove when an attention backend can name its indexer.
    """
    from sglang_plugin.sparse_mla.indexer import TwinhullIndexer

    return TwinhullIndexer


@around(
    "model_loader.loader:ShardedStateLoader._load_sharded_state_files",
    *("self", "model", "model_config", "local_model_path", "padded_weights"),
)
def load_a_tied_table_twice(
    load: Callable[..., None],
    self: Any,
    model: Any,
    model_config: Any,
    local_model_path: str,
    padded_weights: dict,
) -> None:
    """A state saved with a tied head holds one table, where our model keeps two.

    Applied only in workers of our backend. Remove when SGLang unties a head that a checkpoint has.
    """
    from safetensors import safe_open

    from shared_ops.models.checkpoint import EMBEDDING

    def load_files() -> None:
        load(self, model, model_config, local_model_path, padded_weights)

    if not model_config.hf_config.tie_word_embeddings or model.pp_group.world_size > 1:
        return load_files()
    files = Path(local_model_path).glob(self.pattern.format(rank="*", part="*"))
    if any(EMBEDDING in safe_open(file, "pt").keys() for file in files):  # noqa: SIM118
        return load_files()
    embedding, head = model.get_embed_and_head()
    own, embedding.data = embedding.data, head.data  # SGLang then asks for the head alone
    try:
        load_files()
    finally:
        embedding.data = own
    own.copy_(head.data)
    model.checked_load.head_is_embedding = True


def extend_model(architecture: str, extension: type) -> None:
    """Puts `extension` among the bases of a registered model, whose name stays.

    SGLang's DeepSeek loader passes over missing and unknown tensors, and its registry takes only
    whole packages. Only in workers of our backend. Remove when that loader checks its tensors.
    """
    from sglang.srt.models.registry import ModelRegistry

    if not ModelRegistry.is_arch_supported(architecture):  # SGLANG_DISABLED_MODEL_ARCHS
        return
    stock, _ = ModelRegistry.resolve_model_cls(architecture)
    if not issubclass(stock, extension):
        ModelRegistry.models[architecture] = type(stock.__name__, (extension, stock), {})


LAUNCHER_HOOKS = (keep_the_cache_dtype, choose_no_dsa_kernels)
WORKER_HOOKS = (use_our_indexer, load_a_tied_table_twice)
