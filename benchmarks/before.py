"""Another checkout's operators as a contender, in the same process and on the same inputs."""

import inspect
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.harness import OURS, Call, Case, MissingRival, Timing, first_line, measure

BEFORE = f"{OURS} before"
PACKAGE = "shared_ops"
_COPY = f"{PACKAGE}_before"
# A process can hold only one package, and one namespace of torch ops, of each name.
_CLASHING_NAMES = re.compile(rf"\b{PACKAGE}\b|twinhull(?=::)|torch\.ops\.twinhull".encode())


def copy_operators(checkout: Path, folder: Path) -> None:
    """Under names that let them be imported from `folder` beside today's."""
    copy = shutil.copytree(checkout / PACKAGE, folder / _COPY)
    for file in copy.rglob("*.py"):
        file.write_bytes(_CLASHING_NAMES.sub(rb"\g<0>_before", file.read_bytes()))


class Before:
    """Runs a row's own call, with each operator that `modules` import swapped for its namesake."""

    def __init__(self, folder: Path, modules: Iterable[ModuleType]) -> None:
        sys.path.append(str(folder))
        import_module(_COPY)
        self._swapping, self._swaps = False, 0
        self._refusals: dict[str, str | None] = {}
        for module in modules:
            for name, function in inspect.getmembers(module, inspect.isfunction):
                if function.__module__.startswith(f"{PACKAGE}."):
                    setattr(module, name, self._swappable(function))

    def check(self, case: Case) -> None:
        """`case` must be unused, and is used up: some calls advance a state."""
        try:
            case.check(OURS, self.run(case.ours))
            self._refusals[case.name] = None
        except Exception as error:  # such as an argument that it does not know
            self._refusals[case.name] = first_line(error)

    def measure(self, case: Case) -> Timing:
        """A row of this name must have been checked."""
        if (reason := self._refusals[case.name]) is None:
            return measure(case, {BEFORE: partial(self.run, case.ours)})
        timing = measure(case)
        timing.skipped[BEFORE] = reason
        return timing

    def run(self, call: Call) -> Any:
        self._swapping, self._swaps = True, 0
        try:
            result = call()
        finally:
            self._swapping = False
        if not self._swaps:
            raise MissingRival("the row calls no operator that can be swapped")
        return result

    def _swappable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._swaps += self._swapping
            return (_namesake(function) if self._swapping else function)(*args, **kwargs)

        return call


def _namesake(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only among exported names: inside a family, each backend has a function of the same name."""
    name, family = function.__name__, function.__module__.split(".")[1]
    package = import_module(_COPY)
    if not hasattr(package, name) and (Path(package.__path__[0]) / family).is_dir():
        package = import_module(f"{_COPY}.{family}")
    if not hasattr(package, name):
        raise MissingRival(f"it exports no `{name}`")
    return getattr(package, name)
