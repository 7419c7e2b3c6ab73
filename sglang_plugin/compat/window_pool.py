"""Making the `torch_native` backend read a separate window pool."""

from collections.abc import Callable
from typing import Any

import torch

from sglang_plugin.compat.hooks import around

_METHOD = "layers.attention.torch_native_backend:TorchNativeAttnBackend._run_sdpa_forward_"
_TENSORS = ("query", "output", "k_cache", "v_cache", "req_to_token", "req_pool_indices", "seq_lens")
_OPTIONS = ("scaling", "enable_gqa", "causal", "is_cross_attn", "sliding_window_size")


def read_window_slots(attend: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
    """It writes a window layer's keys at the window pool's slots, but reads at the full pool's.

    The two agree only until the first slot is reused. Remove when it translates its reads.
    """
    if kwargs.get("sliding_window_size") is None or not backend.use_sliding_window_kv_pool:
        return attend(backend, *args, **kwargs)
    from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

    query, output, k_cache, v_cache, req_to_token, requests, seq_lens, *rest = args
    full_slots = req_to_token[requests, : int(seq_lens.max())]
    slots = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, full_slots)
    rows = torch.arange(len(requests), device=requests.device)
    return attend(backend, query, output, k_cache, v_cache, slots, rows, seq_lens, *rest, **kwargs)


HOOKS = (
    around(
        f"{_METHOD}extend",
        *("self", *_TENSORS, "extend_prefix_lens", "extend_seq_lens", "encoder_lens", *_OPTIONS),
    )(read_window_slots),
    around(f"{_METHOD}decode", "self", *_TENSORS, "encoder_lens", *_OPTIONS)(read_window_slots),
)
