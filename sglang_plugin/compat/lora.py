"""LoRA: adapters that SGLang would apply only in part, and its layers on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sglang_plugin.compat.hooks import around

# PEFT options that change an adapter's effect, and that SGLang does not read.
_UNREAD_OPTIONS = ("use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save")


def refuse_what_is_unread(adapter: Any, model: str) -> None:
    unread = [option for option in _UNREAD_OPTIONS if adapter.config.hf_config.get(option)]
    if refused := [*unread, *adapter.embedding_layers, *adapter.added_tokens_embeddings]:
        raise ValueError(f"twinhull: {model} cannot apply the adapter's {', '.join(refused)}")


@around(
    "lora.lora:LoRAAdapter._process_weight",
    "self",
    "name",
    "loaded_weight",
    "normalized_target_modules",
)
def keep_every_factor(
    process: Callable[..., None], adapter: Any, name: str, factor: torch.Tensor, targets: Any
) -> None:
    """SGLang drops a tensor that it cannot place in a layer, and fails at one of the MTP layer.

    Remove when it names them.
    """
    vars(adapter).setdefault("twinhull_factors", {})[name] = factor.cpu()


@around("lora.lora:LoRAAdapter._normalize_weights", "self")
def check_sparse_adapter(normalize: Callable[[Any], None], adapter: Any) -> None:
    """SGLang skips kv_a_proj_with_mqa without q_a_proj, and whatever else it has no layer for.

    A misshapen factor ends its scheduler at the first request. Remove when it checks as it loads.
    """
    from sglang.srt.runtime_context import get_device

    from sglang_plugin.sparse_mla.adapters import check_targets, checked_factors

    config, factors = adapter.config, vars(adapter).pop("twinhull_factors", {})
    refuse_what_is_unread(adapter, "a sparse MLA model")
    check_targets(config.target_modules, get_device().device)
    checked = checked_factors(adapter.base_hf_config, factors, config.r, config.target_modules)
    for name, factor in checked.items():
        adapter.layers[int(name.split(".")[2])].weights[name] = factor
    normalize(adapter)


class _Unpinned(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def pin_nothing(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """SGLang's LoRA layers and PyTorch backend pin host memory, which needs a GPU's driver.

    Remove when they ask the platform.
    """
    with _Unpinned():
        return function(*args, **kwargs)


SPARSE_HOOKS = (keep_every_factor, check_sparse_adapter)
CPU_HOOKS = (
    around("lora.lora_manager:LoRAManager.init_lora_modules", "self")(pin_nothing),
    around("lora.lora_manager:LoRAManager.update_lora_info", "self")(pin_nothing),
    around(
        "lora.backend.torch_backend:TorchNativeLoRABackend.prepare_lora_batch",
        *("self", "forward_batch", "weight_indices", "lora_ranks", "scalings"),
        *("use_cuda_graph", "use_prefill_cuda_graph"),
    )(pin_nothing),
)
