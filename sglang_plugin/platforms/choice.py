"""Whether the twinhull platform activates, and why."""

import os
from functools import cache
from importlib.metadata import entry_points
from typing import NamedTuple

import torch

from sglang_plugin.compat.platforms import stock_platform
from sglang_plugin.flags import PLATFORM

_CPU = "sglang_plugin.platforms.cpu:TwinhullCpuPlatform"
_CUDA = "sglang_plugin.platforms.cuda:TwinhullCudaPlatform"


class Choice(NamedTuple):
    class_path: str | None
    reason: str


@cache
def choose_platform() -> Choice:
    if selected := os.environ.get("SGLANG_PLATFORM"):
        reason = f"SGLANG_PLATFORM is {selected}"
        if selected != PLATFORM:
            return Choice(None, reason)
        has_cuda = torch.cuda.is_available() and torch.version.hip is None
        return Choice(_CUDA if has_cuda else _CPU, reason)
    if plugin := other_active_plugin():
        return Choice(None, f"the platform plugin {plugin!r} is active")
    if stock := stock_platform():
        return Choice(None, f"SGLang has its own {stock} platform here")
    return Choice(_CPU, "SGLang has no device here")


@cache
def other_active_plugin() -> str | None:
    """SGLang refuses to start when two platform plugins activate."""
    if os.environ.get("SGLANG_PLATFORM"):  # then it asks no other
        return None
    listed = {name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",")} - {""}
    for plugin in entry_points(group="sglang.srt.platforms"):
        if plugin.name == PLATFORM or (listed and plugin.name not in listed):
            continue
        try:
            if plugin.load()() is not None:
                return plugin.name
        except Exception:  # SGLang calls it too, and logs the error
            continue
    return None
