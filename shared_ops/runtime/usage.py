"""A record of which operators ran on which backends.

Engines run operators in worker processes and swallow plugin failures, so the only proof that
twinhull served a request is a file from the worker. With TWINHULL_USAGE_DIR set, each process
leaves an empty file there at the first call of an operator on a backend, and one under `kernels/`
for each kernel that it compiles or loads.
"""

import os
from functools import cache
from pathlib import Path

from shared_ops.runtime.log import logger, warn_once

USAGE_DIR_VARIABLE = "TWINHULL_USAGE_DIR"


@cache
def note_usage(operator: str, backend: str) -> None:
    logger.info("twinhull: %s runs on the %s backend", operator, backend)
    _touch(f"{operator}.{backend}.used")


def note_kernel(name: str, digest: str) -> None:
    _touch(f"kernels/{name}.{digest[:16]}")


def _touch(name: str) -> None:
    if not (folder := os.environ.get(USAGE_DIR_VARIABLE)):
        return
    try:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).touch()
    except OSError as error:
        warn_once(f"cannot write to {USAGE_DIR_VARIABLE}={folder}: {error.strerror}")


def read_usage(folder: str | Path) -> set[tuple[str, str]]:
    """The (operator, backend) pairs that any process noted in this folder."""
    notes = (path.stem.rpartition(".") for path in Path(folder).glob("*.used"))
    return {(operator, backend) for operator, _, backend in notes}


def read_kernels(folder: str | Path) -> set[str]:
    """The compiled kernels that any process noted in this folder, as "name.digest"."""
    return {path.name for path in Path(folder).glob("kernels/*")}
