"""`python -m vllm_plugin.report`: loads plugins as vLLM does, and prints what took as JSON."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from shared_ops.runtime.host import STOPPED, failed_feature, setting_problems
from vllm_plugin import discovery, entry


def collect() -> dict[str, Any]:
    from vllm import envs
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    problems = setting_problems()
    if not problems:
        load_general_plugins()
    not_loaded = "vLLM did not load the plugin: " + (
        "twinhull's entry points are not installed"
        if envs.VLLM_PLUGINS is None
        else "VLLM_PLUGINS leaves it out"
    )
    if discovery.is_ours(current_platform):
        reason = "vLLM has no other device here"
    else:
        reason = f"twinhull's CPU platform is off: {discovery.reason_to_stay_off() or not_loaded}"
    registrations = entry.registrations or {"plugin": STOPPED if problems else not_loaded}
    problems += discovery.device_problems()
    problems += [failed_feature(name, registrations[name]) for name in entry.failures]
    return {
        "engine": "vllm",
        "version": discovery.vllm_version(),
        "supported": discovery.vllm_is(discovery.SUPPORTED),
        "platform": type(current_platform).__name__,
        "platform_reason": reason,
        "registrations": registrations,
        "problems": [problem._asdict() for problem in problems],
    }


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):  # where vLLM logs
        report = collect()
    print(json.dumps(report))
