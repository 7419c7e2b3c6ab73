"""`python -m sglang_plugin.report`: loads plugins as SGLang does, and prints what took as JSON."""

import json
from typing import Any

from sglang_plugin import features
from sglang_plugin.version import sglang_version, version_refusal


def collect() -> dict[str, Any]:
    refusal = version_refusal()
    platform, reason = _platform(refusal)
    return {
        "engine": "sglang",
        "version": sglang_version(),
        "supported": refusal is None,
        "platform": platform,
        "platform_reason": reason,
        "registrations": {"plugin": refusal} if refusal else _registrations(),
    }


def _platform(refusal: str | None) -> tuple[str, str]:
    try:
        from sglang.srt.platforms import current_platform
    except (ImportError, RuntimeError) as error:  # an old release; a bad SGLANG_PLATFORM
        return "none", refusal or str(error)
    from sglang_plugin.platforms.choice import choose_platform

    return type(current_platform).__name__, refusal or choose_platform().reason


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
