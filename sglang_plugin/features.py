"""When each feature's code runs, and what happens if it fails.

SGLang only logs a plugin's error. So a failure at load time is kept, and raised once the server
arguments show that the feature is wanted. A feature that is not wanted patches nothing.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, Protocol, cast

from sglang_plugin.compat import startup
from sglang_plugin.compat.hooks import apply_hooks


class Feature(Protocol):
    """What a `registration` module provides."""

    def declare(self) -> None:
        """In every process, before the arguments are parsed: add names, and import little."""

    def request(self, server_args: Any) -> str | None:
        """What the user asked for that needs this feature, or None."""

    def configure(self, server_args: Any) -> None:
        """In the launcher, if requested: set defaults and refuse unsupported options."""

    def install(self) -> str | None:
        """In each model worker, if requested: put our classes in place, or say why not."""


# Each feature's name, and the package that holds its `registration`.
FEATURES = {
    "platform": "platforms",
    "sparse_mla": "sparse_mla",
    "encoder_attention": "encoder",
    "jet_nemotron": "jet",
    "experts": "experts",  # after the attention backend has been chosen
}

failures: dict[str, str] = {}  # the error of each feature that raised


def _feature(name: str) -> Feature:
    return cast(Feature, import_module(f"sglang_plugin.{FEATURES[name]}.registration"))


def _failure_of(step: Callable[[], None]) -> str | None:
    try:
        step()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


@cache
def register_features() -> str | None:
    """Declare every feature. Returns the reason if the plugin as a whole cannot work."""
    if reason := _failure_of(_hook_startup):
        return reason
    for name in FEATURES:
        if reason := _failure_of(_feature(name).declare):
            failures[name] = reason
    return None


def reason_inactive() -> str | None:
    """Why no feature can work in this process, or None."""
    if not register_features.cache_info().currsize:
        return "SGLang did not load twinhull's general plugin; check SGLANG_PLUGINS"
    return register_features()


def require_hooks() -> None:
    """SGLang activates a platform even when the general plugin, which mends it, is not loaded."""
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if reason := reason_inactive():
        raise RuntimeError(f"twinhull: cannot honour the twinhull platform: {reason}")


def install_feature(name: str) -> str | None:
    """Install the feature in this process. Returns the reason if it did not take."""
    if name not in failures:
        try:
            return _feature(name).install()
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"
    return failures[name]


def _hook_startup() -> None:
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    apply_hooks(startup.HOOKS)
    startup.callbacks.append(_install_requested)
    register_resolution_hook("handle_model_specific_adjustments")(_configure_requested)


def _configure_requested(server_args: Any, resolve_model: Callable[[Any], None]) -> None:
    for name in FEATURES:
        if request := _feature(name).request(server_args):
            if reason := failures.get(name):
                raise RuntimeError(f"twinhull: cannot honour {request}: {reason}")
            _feature(name).configure(server_args)
            startup.leave_note(server_args, name)
    resolve_model(server_args)


def _install_requested(server_args: Any, role: str) -> None:
    if role == startup.FRONTEND_ROLE and startup.has_note(server_args, "platform"):
        import_module("sglang_plugin.platforms.registration").install_frontend()
    if role == startup.FRONTEND_ROLE and startup.has_note(server_args, "deepseek_v4"):
        import_module("sglang_plugin.v4.glue").install_frontend()
    if role not in startup.WORKER_ROLES:
        return
    for name in FEATURES:
        if startup.has_note(server_args, name) and (reason := install_feature(name)):
            request = _feature(name).request(server_args)
            raise RuntimeError(f"twinhull: cannot honour {request}: {reason}")
