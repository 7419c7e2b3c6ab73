"""What is installed: which vLLM, and whether it already has a device without our platform."""

from contextlib import suppress
from importlib.metadata import version

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from shared_ops.runtime.host import OtherPlatforms, Problem, ask_other_platforms, unused_gpu
from vllm_plugin import names

SUPPORTED = SpecifierSet(">=0.35,<0.36")
# What vllm-ascend pins for the 310P. Only the encoder override fits them.
ENCODER_ONLY = SpecifierSet(">=0.23,<0.27")

_asking_other_plugins = False


def vllm_version() -> str:
    return version("vllm")


def vllm_is(releases: SpecifierSet) -> bool:
    """Release candidates, nightlies and local builds count as their release."""
    return Version(vllm_version()).base_version in releases


def version_refusal() -> str | None:
    return None if vllm_is(SUPPORTED) else f"it needs vLLM 0.35, and this is {vllm_version()}"


def is_ours(platform: object) -> bool:
    return f"{type(platform).__module__}.{type(platform).__name__}" == names.PLATFORM_CLASS


def reason_to_stay_off() -> str | None:
    """Why the CPU platform must not activate, or None where the host has no device for vLLM."""
    if refusal := version_refusal():
        return refusal
    if device := _device_found():
        return device
    return "; ".join(problem.problem for problem in device_problems()) or None


def device_problems() -> list[Problem]:
    """Signs of a device that vLLM has missed. The CPU must not stand in for it unasked."""
    gpu = None if _device_found() else unused_gpu("vLLM")
    return _other_platforms().broken + ([gpu] if gpu else [])


def _device_found() -> str | None:
    from vllm.platforms import builtin_platform_plugins

    if other := _other_platforms().active:
        return f"the platform plugin {other!r} is active"
    for name, detect in builtin_platform_plugins.items():
        with suppress(Exception):  # vLLM reads a failed probe as "no such device" too
            if detect() is not None:
                return f"vLLM has its own {name} platform here"
    return None


def _other_platforms() -> OtherPlatforms:
    from vllm import envs

    global _asking_other_plugins
    if _asking_other_plugins:  # another fallback platform is asking us in turn: let it win
        return OtherPlatforms("that is being probed", [])
    _asking_other_plugins = True
    try:
        return ask_other_platforms("vllm.platform_plugins", envs.VLLM_PLUGINS, "VLLM_PLUGINS")
    finally:
        _asking_other_plugins = False
