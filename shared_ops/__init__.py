"""twinhull's operators and hybrid-model configs. Nothing here imports an engine.

Names load at first use, so that importing the package costs no torch import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shared_ops.encoder.ops import *  # noqa: F403
    from shared_ops.experts.ops import *  # noqa: F403
    from shared_ops.formats.index_page import index_cache_views as index_cache_views
    from shared_ops.hybrid import *  # noqa: F403
    from shared_ops.index_inputs.ops import *  # noqa: F403
    from shared_ops.indexer.ops import *  # noqa: F403
    from shared_ops.jet.ops import *  # noqa: F403
    from shared_ops.latent_inputs.ops import *  # noqa: F403
    from shared_ops.mhc.ops import *  # noqa: F403
    from shared_ops.pooling.call import PoolState as PoolState
    from shared_ops.pooling.ops import *  # noqa: F403
    from shared_ops.rope.ops import *  # noqa: F403
    from shared_ops.sparse_mla.ops import *  # noqa: F403

_EXPORTS = {
    "sparse_mla.ops": (
        "positions_to_slots",
        "read_mla_cache",
        "sparse_mla_attention",
        "triton_bf16_mla_sparse_interface",
        "write_mla_cache",
    ),
    "formats.index_page": ("index_cache_views",),
    "indexer.ops": ("indexer_scores", "indexer_topk", "topk_positions"),
    "index_inputs.ops": (
        "prepare_index_inputs",
        "quantize_e4m3",
        "quantize_index_queries",
        "write_index_cache",
    ),
    "latent_inputs.ops": ("prepare_latent_inputs",),
    "encoder.ops": ("encoder_attention",),
    "jet.ops": ("dynamic_conv", "gated_delta_rule", "gated_rms_norm"),
    "experts.ops": ("dequantize_weight", "routed_experts"),
    "mhc.ops": ("mhc_head", "mhc_post", "mhc_pre"),
    "pooling.call": ("PoolState",),
    "pooling.ops": ("gated_pool", "pools_to_tokens"),
    "rope.ops": ("apply_rope",),
    "hybrid": (
        "JetBlockConfig",
        "JetNemotronConfig",
        "KimiLinearCacheParams",
        "KimiLinearStateShape",
        "Mamba2CacheParams",
        "Mamba2StateDType",
        "Mamba2StateShape",
        "mamba2_state_dtype",
    ),
}
_PACKAGE_OF = {name: package for package, names in _EXPORTS.items() for name in names}

__all__ = list(_PACKAGE_OF)


def __getattr__(name: str) -> Any:
    if name not in _PACKAGE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_PACKAGE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
