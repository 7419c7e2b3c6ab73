"""`python -m sglang_plugin.report`: loads plugins as SGLang does, and prints what took as JSON."""

import json
from typing import Any

from sglang_plugin import features
from sglang_plugin.platforms.choice import Choice, choose_platform
from sglang_plugin.version import sglang_version, version_refusal
from shared_ops.runtime.host import STOPPED, Problem, failed_feature, setting_problems


def collect() -> dict[str, Any]:
    refusal = version_refusal()
    problems = setting_problems()
    inactive = STOPPED if problems else refusal
    platform, reason, device_problems = _platform(refusal)
    has_platform = platform != "none"
    registrations = (
        _registrations() if has_platform and not inactive else {"plugin": inactive or reason}
    )
    problems += device_problems
    problems += [failed_feature(*failure) for failure in features.failures.items()]
    return {
        "engine": "sglang",
        "version": sglang_version(),
        "supported": refusal is None,
        "platform": platform,
        "platform_reason": reason,
        "registrations": registrations,
        "problems": [problem._asdict() for problem in problems],
    }


def _platform(refusal: str | None) -> tuple[str, str, tuple[Problem, ...]]:
    """The active platform's class, why it is that one, and what is wrong with the host."""
    _, reason, problems = Choice(None, refusal) if refusal else choose_platform()
    try:
        from sglang.srt.platforms import current_platform
    except (ImportError, RuntimeError, SystemExit) as error:  # an old release; SGLANG_PLATFORM
        return "none", refusal or str(error), problems
    return type(current_platform).__name__, reason, problems


def _registrations() -> dict[str, str | None]:
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if reason := features.reason_inactive():
        return {"plugin": reason}
    from sglang_plugin.platforms.registration import active_device

    # A server installs only what its flags ask for; here every feature is tried.
    names = [name for name in features.FEATURES if name != "platform" or active_device()]
    return {name: features.install_feature(name) for name in names}


if __name__ == "__main__":
    print(json.dumps(collect()))
