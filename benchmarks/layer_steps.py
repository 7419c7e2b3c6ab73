"""What `layers.py` runs inside an engine."""

import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import torch
from torch.autograd import DeviceType

from benchmarks.stepping import Batch
from testbed.cases.sparse_mla import VOCAB_SIZE
from testbed.logprobs import random_prompts

T = TypeVar("T")

_REPLAYS = 20
_SETTLING_TOKENS = 8
_decoding: list[Batch] = []


class Kernel(NamedTuple):
    name: str
    start_us: float
    us: float


def begin_batch(llm: Any, requests: int, context: int) -> float:
    """Ends the last batch and leaves a new one decoding. The seconds to its first tokens."""
    end_batch(llm)
    prompts = random_prompts([context] * requests, VOCAB_SIZE, context)
    _decoding.append(batch := Batch(llm.llm_engine, f"{requests}-of-{context}", prompts))
    seconds, _ = batch.run_until(1)
    batch.run_until(_SETTLING_TOKENS)
    return seconds


def end_batch(llm: Any) -> None:
    while _decoding:
        _decoding.pop().abort()
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
    torch.accelerator.synchronize()


def step_microseconds(llm: Any, tokens: int) -> float:
    """Of the model's CUDA graph for the next step, replayed back to back to hide the host."""

    def median_time(replay: Callable[[], Any]) -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS)]
        for mark in marks:
            replay()
            mark.record()
        marks[-1].synchronize()
        return 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairwise(marks))

    return _on_next_graph(median_time, tokens)


def step_kernels(llm: Any, tokens: int) -> list[Kernel]:
    """That graph's launches, in the order in which they start."""

    def profile(replay: Callable[[], Any]) -> list[Kernel]:
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            replay()
            replay()  # the first is slowed by the profiler's own start
            torch.cuda.synchronize()
        events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
        events.sort(key=lambda event: event.time_range.start)
        events = events[len(events) // 2 :]
        origin = events[0].time_range.start
        return [Kernel(x.name, x.time_range.start - origin, x.device_time) for x in events]

    return _on_next_graph(profile, tokens)


def _on_next_graph(measure: Callable[[Callable[[], Any]], T], tokens: int) -> T:
    """Within the step, while its inputs stand: a replay writes the same rows again."""
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    run, results = ModelCudaGraphManager.run_fullgraph, []

    def run_fullgraph(manager: Any, batch: Any) -> Any:
        if batch.num_tokens != tokens:
            raise AssertionError(f"the step has {batch.num_tokens} tokens, not {tokens}")
        results.append(measure(manager.graphs[batch].replay))
        return run(manager, batch)

    with patch.object(ModelCudaGraphManager, "run_fullgraph", run_fullgraph):
        _decoding[0].step()
    torch.cuda.synchronize()
    if not results:
        raise AssertionError("the step did not replay a full CUDA graph")
    return results[0]
