"""What can be wrong with a host, as both plugins find it at start-up. It imports no torch."""

import os
from collections.abc import Container
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

from shared_ops.runtime.settings import SETTINGS, read_setting

STOPPED = "a bad setting stops the server"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


class Problem(NamedTuple):
    """Something that `twinhull doctor` reports, as two sentences."""

    problem: str
    next_step: str

    def __str__(self) -> str:
        return f"{self.problem}. {self.next_step}"


def setting_problems() -> list[Problem]:
    """Every bad TWINHULL_ variable, also those that this server would read late or never."""
    problems = []
    for variable in SETTINGS:
        try:
            read_setting(variable)
        except ValueError as error:
            problems.append(Problem(str(error), "Correct or unset it"))
    return problems


def failed_feature(name: str, reason: str | None) -> Problem:
    next_step = "Install a release of the engine that twinhull supports, without other patches"
    return Problem(f"twinhull's {name} does not fit this engine: {reason}", next_step)


def unused_gpu(engine: str) -> Problem | None:
    """For an engine that has found no device: whether it should have found an NVIDIA GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    is_hidden = visible is not None and (not visible.strip() or visible.startswith("-"))
    if is_hidden or not any(map(_is_nvidia_gpu, _PCI_DEVICES.glob("*"))):
        return None
    return Problem(
        f"this host has an NVIDIA GPU that {engine} cannot use",
        'Check the driver with nvidia-smi, or set CUDA_VISIBLE_DEVICES="" to serve on the CPU',
    )


def _is_nvidia_gpu(device: Path) -> bool:
    """The bus lists a card whether or not its driver has loaded."""
    with suppress(OSError):
        vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        return vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS)
    return False


class OtherPlatforms(NamedTuple):
    active: str | None  # the name of a plugin that has found its device
    broken: list[Problem]  # plugins that raised, and so may hide a device


def ask_other_platforms(
    group: str, allowed: Container[str] | None, variable: str
) -> OtherPlatforms:
    """Calls the other plugins of an entry point group. `variable` is where `allowed` came from."""
    active, broken = None, []
    for plugin in entry_points(group=group):
        if plugin.name == "twinhull" or (allowed is not None and plugin.name not in allowed):
            continue
        try:
            if plugin.load()() is not None:
                active = active or plugin.name
        except Exception as error:
            problem = f"the platform plugin {plugin.name!r} failed: {type(error).__name__}: {error}"
            next_step = f"Repair or uninstall it, or set {variable}=twinhull to leave it out"
            broken.append(Problem(problem, next_step))
    return OtherPlatforms(active, broken)
