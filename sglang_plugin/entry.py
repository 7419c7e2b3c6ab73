"""The two entry points that SGLang calls. Importing this module imports no engine."""

import sys

from sglang_plugin.version import version_refusal
from shared_ops.runtime.log import warn_once


def platform() -> str | None:
    """The class path of the twinhull platform, or None where it must stay out of the way."""
    if reason := version_refusal():
        _stand_aside(reason)
        return None
    from sglang_plugin.platforms.choice import choose_platform

    return choose_platform().class_path


def register() -> None:
    """Add the flags and Jet-Nemotron. SGLang calls this in every process."""
    reason = version_refusal()
    if reason is None:
        from sglang_plugin.features import register_features

        reason = register_features()
    if reason:
        _stand_aside(reason)


def _stand_aside(reason: str) -> None:
    from sglang_plugin.flags import flag_in

    # SGLang logs an Exception from a plugin and carries on; it lets SystemExit through.
    if flag := flag_in(sys.argv):
        raise SystemExit(f"twinhull: cannot honour {flag}: {reason}")
    warn_once(f"inactive, because {reason}. Every model runs on SGLang's own code")
