"""One suite of kernels as a job."""

import gc
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib import import_module
from typing import Any

import torch
import triton.testing
from triton.runtime import Autotuner

from benchmarks.harness import Case, checked_contenders, measure

PEAK_BYTES, WAITING_BYTES = 8 * 2**30, 2**30
_TUNING_MILLISECONDS = 4  # for each configuration of a rival that autotunes


@torch.inference_mode()
def time_suite(suite: str, match: str, await_turn: Callable[[], None]) -> list[dict[str, Any]]:
    """The `Timing` of each row whose name contains `match`."""
    os.environ["FLA_CACHE_RESULTS"] = "0"
    triton.testing.do_bench = partial(triton.testing.do_bench, warmup=1, rep=_TUNING_MILLISECONDS)

    def cases() -> Iterator[Case]:
        torch.manual_seed(0)
        rows = import_module(f"benchmarks.{suite}").cases()
        return filter(lambda case: match in case.name, rows)

    # A loop's variable would keep one row's tensors while the next row's are made.
    list(map(_compile, cases()))
    _forget_tunings()
    _free_memory()
    await_turn()
    timings = list(map(measure, cases()))
    _free_memory()
    return list(map(asdict, timings))


def _compile(case: Case) -> None:
    checked_contenders(case)
    torch.cuda.empty_cache()


def _forget_tunings() -> None:
    """What a rival chose while it shared the GPU, it chooses again alone."""
    for value in gc.get_objects():
        if issubclass(type(value), Autotuner):
            value.cache.clear()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
