"""What SGLang needs in order to run without its compiled kernels."""

from collections.abc import Callable
from typing import Any

import torch

from sglang_plugin.compat.hooks import around
from shared_ops.dense.sampling import sample_tokens

# SGLang asks its own platforms only after the plugins, so a plugin must ask them itself.
DEVICE_PROBES = {
    "CPU": "_is_cpu_available",
    "CUDA": "_is_cuda_available",
    "NPU": "_is_npu_available",
    "ROCm": "_is_rocm_available",
    "XPU": "_is_xpu_available",
    "MUSA": "_is_musa_available",
    "MPS": "_is_mps_available",
    "MLU": "_is_mlu_available",
}


def stock_platform() -> str | None:
    """The name of the platform that SGLang would pick with no plugin, if it has one."""
    from sglang.srt import platforms

    found = (name for name, probe in DEVICE_PROBES.items() if getattr(platforms, probe)())
    return next(found, None)


@around(
    "layers.rotary_embedding.factory:get_rope_cpu",
    *("head_size", "rotary_dim", "max_position", "base", "is_neox_style", "rope_scaling"),
    *("dtype", "partial_rotary_factor", "device"),
)
def any_rope_on_the_cpu(get_rope_cpu: Callable[..., Any], *args: Any) -> Any:
    """The CPU's factory builds only DeepSeek's YaRN, and asserts on GLM's plain RoPE.

    Remove when get_rope_cpu falls back to get_rope.
    """
    from sglang.srt.layers.rotary_embedding.factory import get_rope

    scaling = args[5]
    if scaling and scaling.get("rope_type") == "deepseek_yarn":
        return get_rope_cpu(*args)
    return get_rope(*args[:-1])


@around("layers.dp_attention:memcpy", "dst", "src", "dim", "offset", "sz", "offset_src")
def copy_without_triton(memcpy: Callable[..., None], *args: Any) -> None:
    """Data-parallel attention takes its PyTorch copy only in SGLang's own CPU build.

    Remove when it asks the platform.
    """
    from sglang.srt.layers.dp_attention import memcpy_cpu

    memcpy_cpu(*args)


@around("layers.sampler:multinomial_with_seed", "logprobs", "seed", "positions")
def seeded_draw_without_kernels(
    draw: Callable[..., Any], logprobs: torch.Tensor, seed: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """On a CPU, it hashes the seed with an operator from sgl_kernel.

    Remove when that hash has a PyTorch path.
    """
    return sample_tokens(logprobs, [1.0] * len(seed), seed.tolist(), positions.tolist())[:, None]


@around("layers.dual_gemm:DualGemm._select_mode", "self", "gate_up_proj", "hidden_size")
def no_dual_gemm(select_mode: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Every dense MLP imports a CuTe DSL kernel on CUDA, whatever the platform.

    Remove when DualGemm asks the platform.
    """


CPU_HOOKS = (any_rope_on_the_cpu, copy_without_triton, seeded_draw_without_kernels)
CUDA_HOOKS = (no_dual_gemm,)
