"""Keeping our pages apart from other servers' in a KV connector's store.

vLLM's keys do not say how an index page's scales are packed, which differs on sm100.
"""

from collections.abc import Callable
from typing import Any

from shared_ops.runtime.settings import trusts_pages
from vllm_plugin.compat.patch import Patch
from vllm_plugin.sparse_mla import options

_seed_suffix = ""


def _note_whose_pages(init: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        global _seed_suffix
        model = vllm_config.model_config
        is_apart = model is not None and options.is_configured(model) and not trusts_pages()
        _seed_suffix = "-twinhull" if is_apart else ""
        init(self, vllm_config, role, kv_cache_config)

    return __init__


NOTE_WHOSE_PAGES = Patch(
    target="vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1.__init__",
    parameters=("self", "vllm_config", "role", "kv_cache_config"),
    replace=_note_whose_pages,
    reason="The hashes are seeded without the configuration, just after the connector is built.",
    removable_when="An attention backend can name its page format.",
)
SEED_OUR_HASHES = Patch(
    target="vllm.v1.core.kv_cache_utils:resolve_none_hash_seed",
    parameters=("hash_fn",),
    replace=lambda resolve: lambda hash_fn: resolve(hash_fn) + _seed_suffix,
    reason="Every store's keys are block hashes, and each chain of those starts at this seed.",
    removable_when="An attention backend can name its page format.",
)
PATCHES = [NOTE_WHOSE_PAGES, SEED_OUR_HASHES]
