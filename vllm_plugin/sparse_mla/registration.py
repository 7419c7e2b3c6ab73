"""Making the backend known to vLLM."""

from vllm_plugin import names
from vllm_plugin.compat import sparse_mla


def register_backend_name() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if names.SPARSE_MLA_BACKEND not in AttentionBackendEnum.__members__:
        register_backend(names.SPARSE_MLA_BACKEND, names.SPARSE_MLA_BACKEND_CLASS)


def register() -> None:
    register_backend_name()
    sparse_mla.USE_OUR_MODEL.apply()
    sparse_mla.CONFIGURE.apply()
