"""Keeping our pages apart from other servers', whose index keys or rows may mean something else.

SGLang names pages by model and dtype alone. The same name thus covers rotated and unrotated index
keys, and two layouts of fp8 rows, and no page under it is known to be one that we can read.
"""

from collections.abc import Callable
from typing import Any

from sglang_plugin.compat.hooks import around

# The HiCache stores whose keys hold the model's name, and which take a page's index keys too.
NAMED_STORES = ("file", "fast_file", "mooncake", "nixl")


def _page_format() -> str:
    from sglang.srt.runtime_context import process_model_config

    from sglang_plugin.sparse_mla.indexer import stock_rotates

    rotates = stock_rotates(process_model_config().hf_config)
    return "twinhull_rotated" if rotates else "twinhull_unrotated"


@around(
    "managers.cache_controller:HiCacheController.attach_storage_backend",
    *("self", "storage_backend", "prefetch_threshold", "model_name"),
    "storage_backend_extra_config",
)
def store_under_our_name(
    attach: Callable[..., None], self: Any, storage_backend: str, model_name: str | None, **how: Any
) -> None:
    """A store may also be attached to a running server, which no check of the flags sees.

    Remove when an attention backend can name its page format.
    """
    if storage_backend not in NAMED_STORES:
        raise ValueError(f"twinhull: the {storage_backend} store cannot keep our pages apart")
    attach(self, storage_backend, model_name=f"{model_name}-{_page_format()}", **how)


@around(
    "disaggregation.common.conn:CommonKVManager.__init__",
    *("self", "args", "disaggregation_mode", "server_args", "is_mla_backend"),
)
def tell_peers_our_format(init: Callable[..., None], self: Any, args: Any, *rest: Any) -> None:
    """A decode server compares the dtype with any peer's, but the layout only if both state one.

    Remove when an attention backend can name its page format.
    """
    args.kv_cache_dtype_str += f" ({_page_format()})"
    init(self, args, *rest)


STORE_HOOKS = (store_under_our_name,)
PEER_HOOKS = (tell_peers_our_format,)
