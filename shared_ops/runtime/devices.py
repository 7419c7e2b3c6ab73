"""Facts about the device and the installed Triton, read once."""

import os
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    """What the tuning tables are keyed on."""

    arch: int  # 80 for sm80; 0 for Triton's interpreter
    multiprocessors: int
    shared_memory: int  # the most bytes that one block may use

    @property
    def converts_e4m3(self) -> bool:
        return self.arch >= 89


# Gluon's API moves between releases, so only these, which the tests compile for, are trusted.
TRITON_RELEASES = ((3, 6), (3, 8), (3, 9))
_INTERPRETER = Gpu(arch=0, multiprocessors=4, shared_memory=65_536)


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


@cache
def _probe(device: torch.device) -> Gpu:
    if not _is_nvidia(device):
        return _INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return Gpu(
        arch=properties.major * 10 + properties.minor,
        multiprocessors=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )


def gpu_of(device: torch.device) -> Gpu:
    return _probe(device)


@cache
def triton_version() -> tuple[int, int] | None:
    """Triton's major and minor version, or None where it cannot be imported."""
    try:
        major, minor = import_module("triton").__version__.split(".")[:2]
    except (ImportError, AttributeError):  # vLLM leaves a placeholder where Triton is absent
        return None
    return int(major), int(minor)


def triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _runs_triton(device: torch.device) -> bool:
    return _is_nvidia(device) or (device.type == "cpu" and triton_is_interpreted())


def triton_refusal(device: torch.device) -> str | None:
    """Why portable Triton cannot run on this device, or None if it can."""
    if not _runs_triton(device):
        if device.type == "cpu":
            return "CPU tensors need TRITON_INTERPRET=1"
        return "it needs an NVIDIA GPU"
    version = triton_version()
    if version is None:
        return "Triton is not installed"
    if version < (3, 6):
        return f"it needs Triton 3.6 or newer, and {version[0]}.{version[1]} is installed"
    if 0 < (arch := gpu_of(device).arch) < 80:
        return f"it needs sm80 or newer, and this GPU is sm{arch}"
    return None


def is_hopper(device: torch.device) -> bool:
    return gpu_of(device).arch == 90


def gluon_refusal(device: torch.device) -> str | None:
    """Why our Gluon kernels for sm90 cannot run on this device, or None if they can."""
    return ampere_refusal(device) if is_hopper(device) else "it needs an sm90 GPU"


def ampere_refusal(device: torch.device) -> str | None:
    """The same for those that need only the instructions of sm80."""
    if not _runs_triton(device):
        return "it needs an NVIDIA GPU"
    if reason := triton_refusal(device):
        return reason
    if triton_is_interpreted():
        return "Gluon has no interpreter"
    if (version := triton_version()) and version not in TRITON_RELEASES:
        known = ", ".join(f"{major}.{minor}" for major, minor in TRITON_RELEASES)
        return f"it needs one of Triton {known}, and {version[0]}.{version[1]} is installed"
    return None
