"""The Jet-Nemotron config, and the memory that a request needs in a hybrid model."""

from shared_ops.hybrid.dtypes import Mamba2StateDType, mamba2_state_dtype
from shared_ops.hybrid.families import HYBRID_FAMILIES
from shared_ops.hybrid.jet_config import JetBlockConfig, JetNemotronConfig
from shared_ops.hybrid.shapes import (
    KimiLinearCacheParams,
    KimiLinearStateShape,
    Mamba2CacheParams,
    Mamba2StateShape,
)
from shared_ops.hybrid.sizing import (
    RequestMemory,
    hybrid_cache_params,
    pipeline_stages,
    request_memory,
)

__all__ = [
    "HYBRID_FAMILIES",
    "JetBlockConfig",
    "JetNemotronConfig",
    "KimiLinearCacheParams",
    "KimiLinearStateShape",
    "Mamba2CacheParams",
    "Mamba2StateDType",
    "Mamba2StateShape",
    "RequestMemory",
    "hybrid_cache_params",
    "mamba2_state_dtype",
    "pipeline_stages",
    "request_memory",
]
