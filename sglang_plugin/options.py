"""Reading, defaulting and refusing server arguments while SGLang resolves them."""

from collections.abc import Mapping
from typing import Any

import torch

from sglang_plugin.compat.startup import published_args
from shared_ops.runtime.dispatch import kernel_refusal
from shared_ops.runtime.log import warn_once

ATTENTION_FIELDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


def current(server_args: Any) -> Any:
    """The arguments, with every default that has been decided so far."""
    from sglang.srt.arg_groups.model_override_base import resolving_view

    return resolving_view(server_args)


def may_be_on(*fields: str) -> bool:
    """In a worker, whether one of these is set. `twinhull doctor` tries every hook."""
    if (server_args := published_args()) is None:
        return True
    values = (getattr(current(server_args), field) for field in fields)
    return any(value and value != "null" for value in values)


def model_config(server_args: Any) -> Any:
    from sglang.srt.arg_groups.model_override_base import model_config_of

    return model_config_of(server_args)


def architectures(server_args: Any) -> list[str]:
    if server_args.model_path.startswith("instance://"):  # its config arrives later
        return []
    return model_config(server_args).hf_config.architectures or []


def decide(server_args: Any, **values: Any) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    declare_resolution(server_args, "twinhull", **values)


def refuse_options(server_args: Any, feature: str, allowed: Mapping[str, tuple[Any, ...]]) -> None:
    """Raise, naming every argument whose value is not among those allowed for it."""
    args = current(server_args)
    refused = []
    for field, values in allowed.items():
        if (value := getattr(args, field)) in values:
            continue
        option = "--" + field.replace("_", "-") + ("" if value is True else f" {value}")
        names = [choice for choice in values if isinstance(choice, str) and choice != "null"]
        refused.append(f"{option} (use {' or '.join(names)})" if names else option)
    if refused:
        raise ValueError(f"twinhull: {feature} does not support {', '.join(refused)}")


def refuse_untested_devices(server_args: Any, feature: str) -> None:
    device = current(server_args).device
    if device == "cuda" and torch.version.hip:
        device = "ROCm"
    if device not in ("cuda", "cpu", "npu"):
        raise ValueError(f"twinhull: {feature} does not support {device} devices")


def disable_graphs(server_args: Any, feature: str, phase: str) -> None:
    """Turn off CUDA graphs for "prefill" or "decode"; refuse if the user asked for them."""
    from sglang.srt.model_executor.cuda_graph_config import Backend, with_phase

    graphs = current(server_args).cuda_graph_config
    if getattr(graphs, phase).backend == Backend.DISABLED:
        return
    if (phase, "backend") in server_args._cuda_graph_config_locked:
        raise ValueError(f"twinhull: {feature} does not support --cuda-graph-backend-{phase} here")
    decide(server_args, cuda_graph_config=with_phase(graphs, phase, backend=Backend.DISABLED))


def keep_only_decode_graphs(server_args: Any, feature: str) -> None:
    """Our backends replay decode steps, and only on kernels: the reference reads the device."""
    disable_graphs(server_args, feature, "prefill")
    if current(server_args).device == "cuda" and (reason := kernel_refusal(torch.device("cuda"))):
        warn_once(f"{feature} runs on the reference operators, without CUDA graphs: {reason}")
        disable_graphs(server_args, feature, "decode")
