"""Asking each installed engine what it made of the plugin.

An engine is loaded in a child process: it may crash, and two cannot share one process.
"""

import json
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

_ENGINES = ("vllm", "sglang")
_TIMEOUT_SECONDS = 600


def engine_reports() -> list[dict[str, Any]]:
    """Each is the output of the plugin's `report` module, or holds only `engine` and `error`."""
    return [_ask(engine) for engine in _ENGINES if find_spec(engine)]


def _ask(engine: str) -> dict[str, Any]:
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", f"{engine}_plugin.report"],  # -P: not from this folder
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"engine": engine, "error": f"it did not load in {_TIMEOUT_SECONDS} seconds"}
    for line in reversed(child.stdout.splitlines()):  # the engines log there too
        with suppress(ValueError):
            if isinstance(report := json.loads(line), dict) and report.get("engine") == engine:
                return report
    last_words = child.stderr.strip().splitlines()[-1:] or [f"exit status {child.returncode}"]
    return {"engine": engine, "error": last_words[0]}
