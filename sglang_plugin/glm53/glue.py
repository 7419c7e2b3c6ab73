"""GLM-5.3-Flash's `Glue` for the sparse MLA flag: what it accepts, and what it puts in place."""

from typing import Any

from sglang_plugin import options
from sglang_plugin.compat import glm53 as compat
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.compat.sparse_layer import use_our_glue
from sglang_plugin.compat.sparse_mla import extend_model
from sglang_plugin.glm53.config import settle_config as settle_config
from sglang_plugin.sparse_mla.allowed import Allowed
from shared_ops.models.families import GLM_53_FLASH
from shared_ops.models.glm53.config import stages_without_both_kinds

_NAME = GLM_53_FLASH.name

_ALLOWED_OPTIONS: Allowed = {
    "attn_dp_size": (None, 1),
    "attn_cp_size": (1,),
    "enable_layernorm_sp": (False,),
    "enable_attn_tp_input_scattered": (False,),
    "enable_linear_replayssm": (False,),
    "enable_page_major_kv_layout": (False,),
    "enable_torch_compile": (False,),
    "enable_mis": (False,),
    "encoder_only": (False,),
    "language_only": (False,),
}


def stock_needs_deep_gemm(arch: int) -> bool:
    return True


def configure(server_args: Any) -> Allowed:
    from sglang.srt.distributed.utils import get_pp_indices

    text = options.model_config(server_args).hf_text_config
    ranks = options.current(server_args).pp_size
    stages = (range(*get_pp_indices(text.num_hidden_layers, rank, ranks)) for rank in range(ranks))
    if stages_without_both_kinds(text, stages):
        raise ValueError(
            f"twinhull: {_NAME} does not support --pp-size {ranks} "
            "(each stage needs a linear and a sparse layer)"
        )
    apply_hooks(compat.LAUNCHER_HOOKS)
    return _ALLOWED_OPTIONS


def install() -> None:
    from sglang_plugin.glm53.indexer import PooledIndexer
    from sglang_plugin.glm53.model import CheckedGlm53

    apply_hooks(compat.LAUNCHER_HOOKS + compat.WORKER_HOOKS)
    use_our_glue()
    compat.replace_pooled_indexer(PooledIndexer)
    extend_model(GLM_53_FLASH.architectures[0], CheckedGlm53)


def create_backend(runner: Any) -> Any:
    from sglang_plugin.glm53.backend import PooledBackend

    return PooledBackend(runner)
