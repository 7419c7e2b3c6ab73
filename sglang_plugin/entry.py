"""The two entry points that SGLang calls. Importing this module imports no engine."""

import multiprocessing
import os
import sys
from typing import NoReturn

from sglang_plugin.flags import PLATFORM, flag_in
from sglang_plugin.version import version_refusal
from shared_ops.runtime.host import setting_problems
from shared_ops.runtime.log import warn_once


def platform() -> str | None:
    """The class path of the twinhull platform, or None where it must stay out of the way."""
    if reason := version_refusal():
        _stop_if_requested(reason)
        return None
    from sglang_plugin.platforms.choice import choose_platform

    choice = choose_platform()
    for problem in choice.problems:
        _announce(f"the twinhull platform stays off: {problem}")
    return choice.class_path


def register() -> None:
    """Add the flags and Jet-Nemotron. SGLang calls this in every process."""
    if problems := setting_problems():
        _stop(". ".join(map(str, problems)))
    reason = version_refusal()
    if reason is None:
        from sglang_plugin.features import register_features

        reason = register_features()
    if reason:
        _stop_if_requested(reason)
        _announce(f"inactive, because {reason}. Every model runs on SGLang's own code")
        return
    from sglang_plugin.platforms.choice import other_platforms

    if plugin := other_platforms().active:
        _announce(f"the platform plugin {plugin!r} is active, so the twinhull platform is not")


def _stop_if_requested(reason: str) -> None:
    selected = os.environ.get("SGLANG_PLATFORM") == PLATFORM
    if request := f"SGLANG_PLATFORM={PLATFORM}" if selected else flag_in(sys.argv):
        _stop(f"cannot honour {request}: {reason}")


def _stop(message: str) -> NoReturn:
    """SGLang logs an Exception from a plugin and carries on; it lets SystemExit through."""
    raise SystemExit(f"twinhull: {message}")


def _announce(message: str) -> None:
    if multiprocessing.parent_process() is None:  # once for the whole server
        warn_once(message)
