"""What is installed: which vLLM, and whether it already has a device without our platform."""

from importlib.metadata import entry_points, version

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_plugin import names

SUPPORTED = SpecifierSet(">=0.35,<0.36")
# What vllm-ascend pins for the 310P. Only the encoder override fits it.
ENCODER_ONLY = SpecifierSet(">=0.23,<0.24")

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
    """Why the CPU platform must not activate, or None where vLLM would have no device."""
    if refusal := version_refusal():
        return refusal
    from vllm.platforms import builtin_platform_plugins

    if other := _other_active_plugin():
        return f"the platform plugin {other!r} is active"
    for name, detect in builtin_platform_plugins.items():
        try:
            if detect() is not None:
                return f"vLLM has its own {name} platform here"
        except Exception:  # vLLM reads a failed probe as "no such device" too
            continue
    return None


def _other_active_plugin() -> str | None:
    from vllm import envs

    global _asking_other_plugins
    if _asking_other_plugins:  # another fallback platform is asking us in turn: let it win
        return "that is being probed"
    _asking_other_plugins = True
    try:
        for plugin in entry_points(group="vllm.platform_plugins"):
            allowed = envs.VLLM_PLUGINS is None or plugin.name in envs.VLLM_PLUGINS
            try:
                if plugin.name != names.PLUGIN and allowed and plugin.load()() is not None:
                    return plugin.name
            except Exception:  # vLLM logs this itself, and goes on without that plugin
                continue
        return None
    finally:
        _asking_other_plugins = False
