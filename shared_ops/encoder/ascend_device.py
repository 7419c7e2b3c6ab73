"""Finding out whether this host has an Ascend 310P. torch_npu loads at first use."""

from importlib import import_module
from types import ModuleType

import torch

_SOC_VERSIONS_310P = range(200, 206)  # 240 to 243 is the 310B, a different chip


def torch_npu() -> ModuleType:
    return import_module("torch_npu")


def is_ascend_310p() -> bool:
    """Whether the NPU is a 310P. Asking initialises the device, so ask only in a worker."""
    if _import_failure():
        return False
    npu = torch_npu().npu
    if hasattr(npu, "get_soc_version"):
        return npu.get_soc_version() in _SOC_VERSIONS_310P
    return npu.get_device_name().lower().startswith("ascend310p")


def refusal(
    device: torch.device,
    dtype: torch.dtype,
    window: bool = False,
    sinks: bool = False,
    **traits: object,
) -> str | None:
    """Why the `ascend310p` backend cannot run here, or None if it can."""
    if failure := _import_failure():
        return failure
    if device.type == "npu" and not is_ascend_310p():
        return "this NPU is not a 310P"
    if window or sinks:
        return f"the 310P's attention operators take no {'window' if window else 'sinks'}"
    return None


def _import_failure() -> str | None:
    try:
        torch_npu()
    except (ImportError, OSError, RuntimeError) as error:  # the last two: installed without CANN
        return f"torch_npu cannot be imported ({error})"
    return None
