"""One suite of kernels as a job."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import triton.testing
from triton.runtime import Autotuner

from benchmarks.before import Before
from benchmarks.harness import Case, Timing, checked_contenders, measure

PEAK_BYTES, WAITING_BYTES = 8 * 2**30, 2**30
_TUNING_MILLISECONDS = 4  # for each configuration of a rival that autotunes


@torch.inference_mode()
def time_suite(
    suite: str, match: str, copied_operators: Path | None, await_turn: Callable[[], None]
) -> list[dict[str, Any]]:
    """The `Timing` of each row whose name contains `match`."""
    os.environ["FLA_CACHE_RESULTS"] = "0"
    triton.testing.do_bench = partial(triton.testing.do_bench, warmup=1, rep=_TUNING_MILLISECONDS)

    def cases() -> Iterator[Case]:
        torch.manual_seed(0)
        rows = import_module(f"benchmarks.{suite}").cases()
        return filter(lambda case: match in case.name, rows)

    # A loop's variable would keep one row's tensors while the next row's are made.
    list(map(_compile, cases()))
    time_row: Callable[[Case], Timing] = measure
    if copied_operators:
        suites = [module for name, module in sys.modules.items() if name.startswith("benchmarks.")]
        before = Before(copied_operators, suites)
        list(map(partial(_compile, check=before.check), cases()))
        time_row = before.measure
    _forget_tunings()
    _free_memory()
    await_turn()
    timings = list(map(time_row, cases()))
    _free_memory()
    return list(map(asdict, timings))


def _compile(case: Case, check: Callable[[Case], object] = checked_contenders) -> None:
    check(case)
    torch.cuda.empty_cache()


def _forget_tunings() -> None:
    """What a rival chose while it shared the GPU, it chooses again alone."""
    for value in gc.get_objects():
        if issubclass(type(value), Autotuner):
            value.cache.clear()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
