"""The hooks that the twinhull platform needs, whichever model it serves."""

from typing import Any

import torch

from sglang_plugin import options
from sglang_plugin.compat import admission, custom_ops, lora, requests, window_pool
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.compat.native_moe import register_experts
from sglang_plugin.compat.platforms import CPU_HOOKS, CUDA_HOOKS
from sglang_plugin.flags import PLATFORM
from shared_ops.runtime.log import warn_once

_NAME = "the twinhull platform"
_SGLANGS_LORA_BACKEND = "csgmv"
# With any other value, SGLang calls a compiler or CUDA: once the weights have loaded, or later.
ALLOWED_ON_A_CPU: dict[str, tuple[Any, ...]] = {
    "enable_torch_compile": (False,),
    "enable_hierarchical_cache": (False,),
    "enable_memory_saver": (False,),
    "offload_group_size": (-1, 0),
    "enable_paged_experts": (False,),
    "moe_a2a_backend": ("none",),
    "enable_single_batch_overlap": (False,),
    "enable_eplb": (False,),
    "expert_distribution_recorder_mode": (None,),
    "enable_return_routed_experts": (False,),
    "enable_forward_pass_metrics": (False,),
    "kv_canary": ("none",),
}


def active_device() -> str | None:
    """The twinhull platform's device type, or None on any other platform."""
    from sglang.srt.platforms import current_platform

    ours = current_platform.get_dispatch_key_name() == PLATFORM
    return current_platform.device_type if ours else None


def declare() -> None:
    pass


def request(server_args: Any) -> str | None:
    return _NAME if active_device() else None


def configure(server_args: Any) -> None:
    options.refuse_options(server_args, _NAME, {"device": (active_device(),)})
    options.disable_graphs(server_args, _NAME, "prefill")
    if active_device() == "cpu":
        options.refuse_options(server_args, f"a CPU on {_NAME}", ALLOWED_ON_A_CPU)
        options.disable_graphs(server_args, _NAME, "decode")
        _choose_lora_backend(server_args)
        warn_once("SGLang has no device here, so the CPU serves, slowly")


def _choose_lora_backend(server_args: Any) -> None:
    """Every other one is in Triton."""
    if server_args.enable_lora or server_args.lora_paths:
        if server_args.lora_backend == _SGLANGS_LORA_BACKEND:
            options.decide(server_args, lora_backend="torch_native")
        options.refuse_options(server_args, _NAME, {"lora_backend": ("torch_native",)})


def install_frontend() -> None:
    """In each process that takes requests."""
    apply_hooks(requests.FRONTEND_HOOKS)
    requests.answer_bad_input_with_its_cause()


def install() -> None:
    apply_hooks(custom_ops.HOOKS)
    custom_ops.extend_registered_operators()
    register_experts()
    apply_hooks(requests.WORKER_HOOKS + admission.HOOKS)
    if active_device() == "cpu":
        # Routers and penalties call torch.compile whatever the flags say; it needs a C++ compiler.
        torch.compiler.set_stance("force_eager")
        apply_hooks(window_pool.HOOKS + CPU_HOOKS)
        if options.may_be_on("enable_lora", "lora_paths"):
            apply_hooks(lora.CPU_HOOKS)
        return
    from sglang_plugin.platforms.fused_layers import register_fused_layers

    apply_hooks(window_pool.HOOKS + CUDA_HOOKS)
    register_fused_layers()
