"""Telling the server's processes which features the launcher configured."""

from collections.abc import Callable
from typing import Any

from sglang_plugin.compat.hooks import around

WORKER_ROLES = ("scheduler", "encoder")
FRONTEND_ROLE = "tokenizer"

callbacks: list[Callable[[Any, str], None]] = []  # called with the arguments and the role
_published: list[Any] = []


@around("runtime_context:publish", "server_args", "role", "hf_config", "ranks")
def announce_process(publish: Callable[..., Any], server_args: Any, **kwargs: Any) -> Any:
    """Plugins load before the arguments are known, and their errors are swallowed.

    This is the first point where a process knows its arguments, and where an error stops it.
    Remove when SGLang calls general plugins back as a process starts.
    """
    context = publish(server_args, **kwargs)
    _published[:] = [server_args]
    for callback in callbacks:
        callback(server_args, kwargs["role"])
    return context


def leave_note(server_args: Any, feature: str) -> None:
    """Record an empty decision under the feature's name. Decisions travel to the workers."""
    from sglang.srt.arg_groups.overrides import declare_resolution

    declare_resolution(server_args, f"twinhull:{feature}")


def has_note(server_args: Any, feature: str) -> bool:
    decisions = getattr(server_args, "_resolved_overrides", None) or ()
    return any(source == f"twinhull:{feature}" for source, _ in decisions)


def published_args() -> Any:
    """This process's server arguments, or None before it has any, as in `twinhull doctor`."""
    return next(iter(_published), None)


def published_note(feature: str) -> bool:
    """`has_note`, for this process's arguments. False before it has any."""
    return has_note(published_args(), feature)


HOOKS = (announce_process,)
