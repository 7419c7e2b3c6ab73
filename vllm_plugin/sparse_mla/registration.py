"""Making the backend known to vLLM."""

from pkgutil import resolve_name

from vllm_plugin import names
from vllm_plugin.compat import pages, sparse_mla
from vllm_plugin.sparse_mla import options


def register_backend_name() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if names.SPARSE_MLA_BACKEND not in AttentionBackendEnum.__members__:
        register_backend(names.SPARSE_MLA_BACKEND, names.SPARSE_MLA_BACKEND_CLASS)


def register() -> str | None:
    """On a platform that it cannot serve too, so that the flag is refused with the reason."""
    register_backend_name()
    resolve_name("vllm_plugin.v4.config:register")()
    sparse_mla.USE_OUR_MODEL.apply()
    sparse_mla.CONFIGURE.apply()
    for patch in pages.PATCHES:
        patch.apply()
    refusal = options.platform_refusal()
    return refusal and f"it does not support {refusal}"
