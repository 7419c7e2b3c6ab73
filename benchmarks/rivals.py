"""Finding rival kernels where their makers' packages install them."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch

from benchmarks.harness import MissingRival


@cache
def rival_module(*names: str) -> ModuleType:
    """The first of these modules that can be imported."""
    failures = []
    for name in names:
        try:
            return import_module(name)
        except ImportError as error:
            failures.append(str(error))
    raise MissingRival("; ".join(failures))


@cache
def load_vllm_library(relative_path: str) -> None:
    """Register the torch ops of a compiled library in vLLM's wheel, without importing vLLM."""
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        raise MissingRival("vLLM, whose wheel carries it, is not installed")
    if torch.cuda.get_device_capability() != (9, 0):
        raise MissingRival("it is compared on Hopper GPUs only")
    library = Path(spec.origin).parent / relative_path
    if not library.exists():
        raise MissingRival(f"this vLLM has no {relative_path}")
    torch.ops.load_library(library)
