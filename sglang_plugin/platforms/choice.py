"""Whether the twinhull platform activates, and why."""

import os
from functools import cache
from typing import NamedTuple

from sglang_plugin.compat.platforms import stock_platform
from sglang_plugin.flags import PLATFORM
from shared_ops.runtime.host import OtherPlatforms, Problem, ask_other_platforms, unused_gpu

_CPU = "sglang_plugin.platforms.cpu:TwinhullCpuPlatform"
_CUDA = "sglang_plugin.platforms.cuda:TwinhullCudaPlatform"


class Choice(NamedTuple):
    class_path: str | None
    reason: str
    problems: tuple[Problem, ...] = ()  # signs of a device that SGLang has missed


@cache
def choose_platform() -> Choice:
    if selected := os.environ.get("SGLANG_PLATFORM"):
        reason = f"SGLANG_PLATFORM is {selected}"
        if selected != PLATFORM:
            return Choice(None, reason)
        stock = stock_platform()
        if stock not in ("CPU", "CUDA", None):
            problem = f"the twinhull platform does not run on {stock} devices"
            return Choice(None, problem, (Problem(problem, "Unset SGLANG_PLATFORM"),))
        return Choice(_CUDA, reason) if stock == "CUDA" else _cpu_unless_a_device_failed(reason)
    plugin, broken = other_platforms()
    if plugin:
        return Choice(None, f"the platform plugin {plugin!r} is active", tuple(broken))
    if stock := stock_platform():
        return Choice(None, f"SGLang has its own {stock} platform here", tuple(broken))
    return _cpu_unless_a_device_failed("SGLang has no device here")


def _cpu_unless_a_device_failed(reason: str) -> Choice:
    gpu = unused_gpu("SGLang")
    if problems := other_platforms().broken + ([gpu] if gpu else []):
        return Choice(None, "; ".join(problem.problem for problem in problems), tuple(problems))
    return Choice(_CPU, reason)


@cache
def other_platforms() -> OtherPlatforms:
    """SGLang refuses to start when two platform plugins activate."""
    if os.environ.get("SGLANG_PLATFORM"):  # then it asks no other
        return OtherPlatforms(None, [])
    listed = {name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",")} - {""}
    return ask_other_platforms("sglang.srt.platforms", listed or None, "SGLANG_PLUGINS")
