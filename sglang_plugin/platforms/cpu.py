"""SGLang on a CPU, from the ordinary wheel."""

from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from sglang_plugin.features import require_hooks
from sglang_plugin.flags import PLATFORM

# Left to itself, SGLang fills nearly all free memory with caches.
_LAPTOP_DEFAULTS = {
    "max_total_tokens": 16_384,
    "max_running_requests": 16,
    "chunked_prefill_size": 2048,
    "mem_fraction_static": 0.85,
}
_STATES_PER_REQUEST = 4  # what the radix cache reserves for a hybrid model with pages


class TwinhullCpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def get_dispatch_key_name(self) -> str:
        return PLATFORM

    def get_device(self, device_id: int = 0) -> str:
        return "cpu"  # SGLang parses this as the --device string

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def get_torch_profiler_activity_str(self) -> str:
        return "CPU"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.CPU

    def apply_server_args_defaults(self, server_args: Any) -> None:
        require_hooks()
        if server_args.attention_backend == "intel_amx":  # filled in for any x86 CPU
            server_args.attention_backend = self.get_default_attention_backend()
        for field, value in _LAPTOP_DEFAULTS.items():
            if getattr(server_args, field) is None:
                setattr(server_args, field, value)
        if server_args.max_mamba_cache_size is None:
            states = _STATES_PER_REQUEST * server_args.max_running_requests
            server_args.max_mamba_cache_size = states
