"""Refusing a prompt that SGLang would queue for ever."""

from collections.abc import Callable
from typing import Any

from sglang_plugin.compat.hooks import around


@around(
    "mem_cache.allocator.base:BaseTokenToKVPoolAllocator.max_new_tokens_for_memory",
    *("self", "input_tokens", "max_new_tokens", "token_capacity", "sliding_window_size"),
    *("chunk_size", "prefill_retire_lag", "eviction_interval", "checkpoint_interval"),
    *("decode_retire_lag", "reprefill_tail_tokens", "chunk_align", "shares_prefixes"),
)
def refuse_what_never_fits(clip: Callable[..., int], allocator: Any, **request: Any) -> int | None:
    """Admission keeps a page in reserve, and the limit on a prompt's length only six tokens.

    A prompt that reaches into the pool's last two pages is granted no new token, and mostly is
    never admitted. Remove when SGLang returns None for it, as it does for a pool with windows.
    """
    if allocator.page_size > 1 and not clip(allocator, **request | {"max_new_tokens": 1}):
        return None
    return clip(allocator, **request)


HOOKS = (refuse_what_never_fits,)
