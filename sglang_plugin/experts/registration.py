"""When our expert operator takes the place of SGLang's kernels, and which options it takes."""

from typing import Any

import torch

from sglang_plugin import options
from sglang_plugin.compat import experts as compat
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.flags import SPARSE_MLA_BACKEND
from sglang_plugin.platforms.registration import active_device
from shared_ops.runtime.devices import gpu_of

_BLOCK = [128, 128]
_FIRST_WITH_MXFP4 = 90

ALLOWED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "moe_runner_backend": ("auto",),
    "moe_a2a_backend": ("none",),
    "enable_paged_experts": (False,),
    "kt_weight_path": (None,),
    # An adapter on the experts runs inside one of SGLang's kernels.
    "enable_lora": (None, False),
    "lora_paths": (None, []),
}


def declare() -> None:
    pass


def request(server_args: Any) -> str | None:
    if not options.architectures(server_args):
        return None
    args, model = options.current(server_args), options.model_config(server_args)
    if active_device() == "cpu":
        return model.quantization and f"{model.quantization} weights on a CPU"
    if args.attention_backend != SPARSE_MLA_BACKEND or model.quantization != "fp8":
        return None
    gpu = gpu_of(torch.device(args.device))
    if model.is_fp4_experts and gpu.arch < _FIRST_WITH_MXFP4:
        return f"MXFP4 experts on sm{gpu.arch}"
    return None if gpu.converts_e4m3 else f"fp8 experts on sm{gpu.arch}"


def configure(server_args: Any) -> None:
    args, model = options.current(server_args), options.model_config(server_args)
    if args.attention_backend != SPARSE_MLA_BACKEND or model.quantization != "fp8":
        raise ValueError(
            f"twinhull: the twinhull platform cannot run {model.quantization} weights on a CPU"
        )
    require_blocks(model, str(request(server_args)))
    options.refuse_options(server_args, f"serving {request(server_args)}", ALLOWED_OPTIONS)


def require_blocks(model: Any, subject: str) -> None:
    """`model` is SGLang's ModelConfig, of an fp8 model."""
    if model.hf_quant_config.get("weight_block_size") != _BLOCK:
        raise ValueError(
            f"twinhull: {subject} need a checkpoint that is quantised in blocks "
            f"(weight_block_size {_BLOCK})"
        )


def install() -> None:
    apply_hooks(compat.HOOKS + (compat.CPU_HOOKS if active_device() == "cpu" else ()))
