"""The sparse MLA flag: what it accepts, and what it puts in place."""

import json
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol, cast

import torch

from sglang_plugin import options
from sglang_plugin.compat import admission, startup
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.compat.sparse_mla import LAUNCHER_HOOKS
from sglang_plugin.compat.v4 import read_converted_configs
from sglang_plugin.flags import SPARSE_MLA_BACKEND
from sglang_plugin.platforms.registration import active_device
from sglang_plugin.sparse_mla.allowed import Allowed, allowed_options
from shared_ops.models.families import DEEPSEEK_V4, FAMILIES, GLM_5, Family, family_of
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.log import warn_once

_FLAG = f"--attention-backend {SPARSE_MLA_BACKEND}"

# Each family's model type, and the module that is its `Glue`.
GLUE = {
    "deepseek_v32": "sglang_plugin.sparse_mla.family",
    "deepseek_v4": "sglang_plugin.v4.glue",
    "glm5_next": "sglang_plugin.glm53.glue",
    "glm_moe_dsa": "sglang_plugin.sparse_mla.family",
}


class Glue(Protocol):
    """What a family adds to the flag. Importing its module must import little."""

    def stock_needs_deep_gemm(self, arch: int) -> bool:
        """Whether SGLang's own indexer for it calls DeepGEMM on such a GPU."""

    def configure(self, server_args: Any) -> Allowed:
        """In the launcher: set its defaults, and return its changes to `allowed_options`."""

    def install(self) -> None:
        """In a worker that serves it: put its models and hooks in place."""

    def create_backend(self, runner: Any) -> Any:
        """Its attention backend, for SGLang's model runner."""


def declare() -> None:
    from sglang.srt.arg_groups.choices import add_attention_backend_choices

    add_attention_backend_choices([SPARSE_MLA_BACKEND])
    read_converted_configs()


def request(server_args: Any) -> str | None:
    named = {getattr(server_args, field) for field in options.ATTENTION_FIELDS}
    if SPARSE_MLA_BACKEND in named:
        return _FLAG
    if named != {None} or not options.architectures(server_args):
        return None
    if not (family := _served_family(options.model_config(server_args).hf_config)):
        return None
    # SGLang's own sparse backends cannot run on our platform.
    return _FLAG if active_device() or _stock_cannot_run(server_args, family) else None


def _stock_cannot_run(server_args: Any, family: Family) -> bool:
    args = options.current(server_args)
    names_stock_kernels = args.dsa_prefill_backend or args.dsa_decode_backend
    if args.device != "cuda" or torch.version.hip or names_stock_kernels:
        return False
    if (arch := gpu_of(torch.device("cuda")).arch) < 90:
        reason = f"kernels for {family.name} need sm90 or newer, and this GPU is sm{arch}"
    elif arch // 10 == 12 and not _has_sm120_kernels(family, args.kv_cache_dtype):
        reason = f"kernels for {family.name} on this cache need sm100, and this GPU is sm{arch}"
    elif _glue(family.model_type).stock_needs_deep_gemm(arch) and not find_spec("deep_gemm"):
        reason = f"indexer for {family.name} needs DeepGEMM, which is not installed"
    else:
        return False
    warn_once(f"choosing {_FLAG}: SGLang's own {reason}")
    return True


def _has_sm120_kernels(family: Family, cache_dtype: str) -> bool:
    """For the others, SGLang picks TensorRT-LLM's on any Blackwell. There, `auto` means fp8."""
    return family is DEEPSEEK_V4 or (family is GLM_5 and cache_dtype in ("auto", "fp8_e4m3"))


def _served_family(config: Any) -> Family | None:
    family = family_of(config)
    return family if family and family.model_type in GLUE else None


def configure(server_args: Any) -> None:
    model = options.model_config(server_args)
    check_platform(options.current(server_args).device)
    family = _settle_config(server_args, model.hf_config)
    options.decide(
        server_args, attention_backend=server_args.attention_backend or SPARSE_MLA_BACKEND
    )
    startup.leave_note(server_args, family.model_type)
    allowed = allowed_options(model) | _glue(family.model_type).configure(server_args)
    options.refuse_options(server_args, _FLAG, allowed)
    options.keep_only_decode_graphs(server_args, _FLAG)
    if model.dtype == torch.float32:  # only the reference operators take it
        options.disable_graphs(server_args, f"{_FLAG} in float32", "decode")
    apply_hooks(LAUNCHER_HOOKS)


def install() -> None:
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.models.deepseek_common.attention_backend_handler import (
        AttentionBackendRegistry,
        AttnForwardMethod,
    )

    apply_hooks(LAUNCHER_HOOKS + admission.HOOKS)
    register_attention_backend(SPARSE_MLA_BACKEND)(_create_backend)
    # A backend without a handler gets dense attention in prefill.
    AttentionBackendRegistry.register(SPARSE_MLA_BACKEND, lambda *_: AttnForwardMethod.MLA)
    for glue in _served_glue():
        glue.install()


def _glue(model_type: str) -> Glue:
    return cast(Glue, import_module(GLUE[model_type]))


def _served_glue() -> list[Glue]:
    """That of the family which the launcher found. `twinhull doctor` has none, and tries all."""
    served = [kind for kind in GLUE if startup.published_note(kind)]
    return list(dict.fromkeys(map(_glue, served or GLUE)))


def _create_backend(runner: Any) -> Any:
    return _served_glue()[0].create_backend(runner)


def check_platform(device: str) -> None:
    if torch.version.hip or not (device == "cuda" or active_device()):
        found = "ROCm" if torch.version.hip else f"SGLang's {device} platform"
        raise ValueError(
            f"twinhull: {_FLAG} does not support {found}: it runs on CUDA and the twinhull platform"
        )


def _settle_config(server_args: Any, config: Any) -> Family:
    """Each worker reads the config anew, so what was completed travels as an override."""
    if not (family := _served_family(config)):
        names = ", ".join(family.name for family in FAMILIES if family.model_type in GLUE)
        raise ValueError(
            f"twinhull: {_FLAG} serves models that have an indexer ({names}); "
            f"this {config.architectures[0]} is not one"
        )
    overrides = json.loads(options.current(server_args).json_model_override_args)
    if settle := getattr(_glue(family.model_type), "settle_config", None):
        faults = settle(server_args, overrides)  # for a config that SGLang reads its own way
    else:
        before = deepcopy(vars(config))
        faults = family.settle(config, overrides)
        overrides |= {
            field: value for field, value in vars(config).items() if before.get(field) != value
        }
    if faults:
        raise ValueError(f"twinhull: {_FLAG} does not support a model with {'; '.join(faults)}")
    options.decide(server_args, json_model_override_args=json.dumps(overrides))
    return family
