"""Whether twinhull serves a model's sparse attention."""

from typing import TYPE_CHECKING

from shared_ops.models.families import Family, family_of
from shared_ops.runtime.log import warn_once
from vllm_plugin import discovery, names

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def choose_backend(config: "VllmConfig") -> bool:
    """True if the user named our backend, or named none and vLLM's own cannot run here."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    attention = config.attention_config
    if config.model_config is None:
        return False
    ours = AttentionBackendEnum[names.SPARSE_MLA_BACKEND]
    is_open = attention.backend is None and not attention.backend_per_kind
    family = family_of(config.model_config.hf_config, "sparse_mla")
    if is_open and family and (gap := _gap_in_vllm(family)):
        warn_once(f"using --attention-backend {ours.name}, because {gap}")
        attention.backend = ours
    return attention.backend is not None and attention.backend.name == ours.name


def _gap_in_vllm(family: Family) -> str | None:
    """Each GPU that DeepGEMM supports has a sparse backend in vLLM, and no other does."""
    from vllm import envs
    from vllm.platforms import current_platform
    from vllm.utils import deep_gemm, import_utils

    if discovery.is_ours(current_platform):
        return "vLLM has no device here"
    if not current_platform.is_cuda():
        return None
    if not current_platform.support_deep_gemm():
        return "vLLM has no sparse MLA for this GPU"
    if not deep_gemm.has_deep_gemm():
        return "vLLM's indexer needs DeepGEMM, which is not installed"
    # With the variable off, vLLM's indexer still uses DeepGEMM but no longer looks for nvcc.
    if envs.VLLM_USE_DEEP_GEMM and not deep_gemm.is_deep_gemm_supported():
        return "vLLM's indexer needs DeepGEMM, which finds no nvcc that it can use"
    if "hc_mult" in family.widths and not import_utils.has_tilelang():
        return "vLLM's mHC needs TileLang, which is not installed"
    return None
