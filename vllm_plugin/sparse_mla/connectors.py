"""The KV connectors that the backend serves: those that move whole pages of every cache.

The others save and load around the attention op, which never sees the index cache, or move single
rows, which an index page does not have. A restored prefix would then select from stale keys.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shared_ops.runtime.settings import trusts_pages

if TYPE_CHECKING:
    from vllm.config import VllmConfig

WHOLE_PAGE_CONNECTORS = (
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
    "MooncakeConnector",
    "MooncakeStoreConnector",
)
# vLLM's own index cache has no other. Between unequal sizes a connector would cut pages up.
PAGE_SIZE = 64
_UNCHECKED_PEER = (
    "it cannot tell a peer's page format: set TWINHULL_TRUST_PAGES=on if no peer is stock vLLM on "
    "sm100"
)


def is_requested(config: "VllmConfig") -> bool:
    transfer = config.kv_transfer_config
    is_named = transfer is not None and transfer.kv_connector is not None
    return is_named or config.cache_config.kv_offloading_size is not None


def unsupported(config: "VllmConfig") -> list[str]:
    if not is_requested(config):
        return []
    cache, refused = config.cache_config, []
    if config.kv_transfer_config is not None:
        served = f"use {', '.join(WHOLE_PAGE_CONNECTORS)} or a MultiConnector of those"
        for name in connector_names(vars(config.kv_transfer_config)):
            if name not in WHOLE_PAGE_CONNECTORS:
                refused.append(f"--kv-transfer-config with {name} ({served})")
            elif name == "MooncakeConnector" and not trusts_pages():
                refused.append(f"--kv-transfer-config with {name} ({_UNCHECKED_PEER})")
    if cache.kv_offloading_size is not None and cache.kv_offloading_backend != "native":
        refused.append(f"--kv-offloading-backend {cache.kv_offloading_backend} (use native)")
    if cache.block_size != PAGE_SIZE:
        refused.append(f"--block-size {cache.block_size} with a KV connector (use {PAGE_SIZE})")
    return refused


def connector_names(transfer: dict[str, Any]) -> Iterator[str]:
    name = transfer.get("kv_connector")
    if module := transfer.get("kv_connector_module_path"):
        yield f"{module}.{name}"
    elif name == "MultiConnector":
        for part in transfer.get("kv_connector_extra_config", {}).get("connectors", ()):
            yield from connector_names(part)
    elif name is not None:
        yield name
