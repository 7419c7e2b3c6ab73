"""The one way that kernels are timed: results checked first, then all contenders in turns."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

Call = Callable[[], Any]

# Each suite's module and title.
SUITES = {
    "sparse_prefill": "Sparse MLA prefill",
    "sparse_decode": "Sparse MLA decode",
    "sparse_fp8": "Sparse MLA over fp8 caches",
    "sparse_512": "Sparse MLA for DeepSeek V4 and GLM-5.3",
    "indexer": "Indexer: scores and top-k",
    "jet_kernels": "Jet-Nemotron",
    "encoder": "Encoder attention",
    "small_operators": "The small operators, at 64 tokens",
    "scaling": "Ten times the context or the batch",
}

OURS = "twinhull"

_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_MICROSECONDS = 5, 15, 1e5
_HOST_CALLS = 15


class MissingRival(Exception):
    """Raised by a rival that is not installed, or cannot run the case. It is skipped by name."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """One row of a suite. A suite is a module whose `cases()` yields them."""

    name: str
    ours: Call
    rivals: dict[str, Call]
    # check(contender, result) raises unless the result is right; our name is "twinhull".
    check: Callable[[str, Any], None]
    flops: float = 0  # in 16-bit arithmetic: count fp8 work at half
    memory_bytes: float = 0  # the least that must cross device memory


@dataclass(frozen=True, kw_only=True)
class Timing:
    name: str
    ours_us: float
    host_us: float  # what one eager call costs the CPU
    extra_mb: float  # the peak of what one call allocates, its results included
    floor_us: float  # the time at the hardware's limit
    rivals_us: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


def assert_near(contender: str, actual: torch.Tensor, expected: torch.Tensor, limit: float) -> None:
    error = ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
    if not error < limit:
        raise AssertionError(f"{contender} is wrong: relative error {error:.3g}, limit {limit}")


@cache
def _cache_flusher() -> torch.Tensor:
    return torch.zeros(64 << 20, device="cuda")


def microseconds(calls: dict[str, Call]) -> dict[str, float]:
    """Each call's median time over CUDA-graph replays, taken in turns from a cold L2 cache."""
    graphs = {}
    for name, call in calls.items():
        call()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            call()
    samples: dict[str, list[float]] = {name: [] for name in calls}
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and sum(map(sum, samples.values())) > _ENOUGH_MICROSECONDS:
            break
        for name, graph in graphs.items():
            _cache_flusher().sum()  # read, not written: dirty lines would slow the next kernel
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 1e3)
    return {name: statistics.median(times) for name, times in samples.items()}


def host_microseconds(call: Call) -> float:
    samples = []
    for _ in range(_HOST_CALLS):
        start = time.perf_counter()
        call()
        samples.append((time.perf_counter() - start) * 1e6)
    torch.cuda.synchronize()
    return statistics.median(samples)


def extra_megabytes(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


@cache
def hardware_limits() -> tuple[float, float]:
    """This GPU's measured bf16 FLOPs and memory bytes per microsecond."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    vector = torch.randn(1 << 28, device="cuda")
    copy = torch.empty_like(vector)
    times = microseconds(
        {"matmul": lambda: matrix @ matrix, "copy": lambda: torch.neg(vector, out=copy)}
    )
    return 2 * 8192**3 / times["matmul"], 2 * vector.nbytes / times["copy"]


def checked_contenders(case: Case) -> tuple[dict[str, Call], dict[str, str]]:
    """Those that gave the right result, and why each other rival is skipped."""
    case.check(OURS, case.ours())
    contenders, skipped = {OURS: case.ours}, {}
    for name, rival in case.rivals.items():
        try:
            case.check(name, rival())
            contenders[name] = rival
        except Exception as error:  # such as too little shared memory on this GPU
            if name.startswith(OURS) and not isinstance(error, MissingRival):
                raise
            skipped[name] = first_line(error)
    return contenders, skipped


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def measure(case: Case, already_checked: dict[str, Call] | None = None) -> Timing:
    contenders, skipped = checked_contenders(case)
    times = microseconds(contenders | (already_checked or {}))
    flops_rate, byte_rate = hardware_limits()
    return Timing(
        name=case.name,
        ours_us=times.pop(OURS),
        host_us=host_microseconds(case.ours),
        extra_mb=extra_megabytes(case.ours),
        floor_us=max(case.flops / flops_rate, case.memory_bytes / byte_rate),
        rivals_us=times,
        skipped=skipped,
    )
