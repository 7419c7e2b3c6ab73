"""SGLang on a CUDA GPU, without sgl_kernel: most fused operators take their PyTorch paths."""

import os
from typing import Any

import torch
from sglang.srt.platforms.cuda import CudaDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities, SRTPlatform

from sglang_plugin.compat.absent_kernels import tolerate_absent_kernels
from sglang_plugin.features import require_hooks
from sglang_plugin.flags import PLATFORM


class TwinhullCudaPlatform(CudaDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(supports_triton=True, graph_capture=True)

    def __init__(self) -> None:
        # SGLang builds its platform before it imports any layer.
        tolerate_absent_kernels()
        os.environ.setdefault("SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK", "1")

    def get_dispatch_key_name(self) -> str:
        return PLATFORM

    def get_default_attention_backend(self) -> str:
        return "triton"

    def get_group_coordinator_device(self, local_rank: int) -> torch.device:
        return self.get_device(local_rank)

    def get_graph_runner_cls(self) -> type:
        from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

        return DecodeCudaGraphRunner

    def get_torch_profiler_activity_str(self) -> str:
        return "CUDA"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.CUDA

    def apply_server_args_defaults(self, server_args: Any) -> None:
        require_hooks()
        server_args.sampling_backend = server_args.sampling_backend or "pytorch"
        # The default on Hopper is FlashAttention 3, from sgl_kernel.
        server_args.mm_attention_backend = server_args.mm_attention_backend or "triton_attn"
        server_args.disable_custom_all_reduce = True
