"""What is wrong in the doctor's findings, and what to do about each fault."""

import os
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from shared_ops.runtime.host import Problem, setting_problems
from shared_ops.runtime.settings import SETTINGS
from shared_ops.runtime.usage import USAGE_DIR_VARIABLE


def problems_of(report: dict[str, Any]) -> list[Problem]:
    found = [*setting_problems(), *_misspelt_variables(), *_unusable_usage_folder()]
    for engine in report["engines"]:
        found += _engine_problems(engine)
    next_step = (
        "Set TWINHULL_BACKEND to triton, or else to reference, until this check passes, "
        "and report the fault with this output"
    )
    found += [
        Problem(f"the self-check of {check['name']} failed: {check['detail']}", next_step)
        for check in report["self_check"]
        if not check["passed"]
    ]
    return list(dict.fromkeys(found))  # each plugin reports the host's faults too


def _misspelt_variables() -> Iterator[Problem]:
    known = [*SETTINGS, USAGE_DIR_VARIABLE]
    for name in sorted(os.environ.keys() - known):
        if meant := get_close_matches(name.upper(), known, n=1, cutoff=0.85):
            yield Problem(f"{name} is set, and twinhull never reads it", f"Rename it to {meant[0]}")


def _unusable_usage_folder() -> Iterator[Problem]:
    if not (folder := os.environ.get(USAGE_DIR_VARIABLE)):
        return
    path = Path(folder).absolute()
    nearest = next(filter(os.path.exists, (path, *path.parents)))  # a server makes the rest
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        problem = f"{USAGE_DIR_VARIABLE}={folder} is no folder that this user can write to"
        yield Problem(problem, "Correct or unset it")


def _engine_problems(engine: dict[str, Any]) -> list[Problem]:
    name = engine["engine"]
    if "error" in engine:
        next_step = f"Run `python -m {name}_plugin.report` for the traceback, and repair {name}"
        return [Problem(f"{name} could not be loaded: {engine['error']}", next_step)]
    reasons = list(engine["registrations"].values())
    if engine["problems"] or None in reasons:
        return [Problem(**problem) for problem in engine["problems"]]
    if engine["supported"]:
        variable = f"{name.upper()}_PLUGINS"
        next_step = (
            f"Install twinhull beside {name}, and include twinhull in {variable} if it is set"
        )
    else:
        next_step = (
            f"Install a release that twinhull supports: pip install '.[{name}]' in its clone"
        )
    return [Problem(f"{name} runs without twinhull: {reasons[0]}", next_step)]
