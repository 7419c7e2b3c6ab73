"""Refusing a prompt that SGLang would queue for ever."""

from array import array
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


@around("managers.scheduler:Scheduler.get_init_info", "self")
def require_room_for_a_token(report: Callable[[Any], dict], scheduler: Any) -> dict:
    """A refused prompt is answered after a step of one token, so without that room all would wait.

    A pool of windows needs a third page too, where SGLang asks only for a window and a page.
    Remove when it checks its pools against its own admission at start-up.
    """
    from sglang.srt.managers.req import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    shortest = Req("one token", "", array("q", [0]), SamplingParams(max_new_tokens=1))
    scheduler.init_req_max_new_tokens(shortest)
    windows = getattr(scheduler.token_to_kv_pool_allocator, "size_swa", 0)
    if shortest.to_finish is not None or 0 < windows <= 2 * scheduler.page_size:
        raise ValueError(
            f"twinhull: a cache of {scheduler.max_total_num_tokens} tokens in pages of "
            f"{scheduler.page_size} admits no request: raise --max-total-tokens, "
            "--mem-fraction-static or, for a model with windows, --swa-full-tokens-ratio"
        )
    return report(scheduler)


HOOKS = (refuse_what_never_fits, require_room_for_a_token)
