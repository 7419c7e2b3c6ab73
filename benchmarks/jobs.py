"""Benchmarks in processes of their own: they compile and check side by side, and time in turns."""

import multiprocessing
import os
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple
from unittest.mock import patch


class Job(NamedTuple):
    name: tuple[str, str]
    # Picklable. It calls its argument once it is ready, which returns when the GPU is its own.
    run: Callable[[Callable[[], None]], Any]
    peak_bytes: int  # of GPU memory
    waiting_bytes: int
    variables: Mapping[str, str] = {}  # added to its environment


class Failure(NamedTuple):
    reason: str


def run_jobs(jobs: Iterable[Job], gpu_bytes: int, cores: int) -> Iterator[tuple[Job, Any]]:
    """Each job with its result or `Failure`. Those that do not fit together form a later wave."""
    pending = deque(jobs)
    while pending:
        workers: list[_Worker] = []
        try:
            while True:
                busy = {worker.pipe: worker for worker in workers if worker.is_preparing}
                room = gpu_bytes - sum(worker.held_bytes() for worker in workers)
                if pending and len(busy) < cores and (pending[0].peak_bytes <= room or not workers):
                    workers.append(_Worker(pending.popleft()))
                elif busy:
                    for pipe in wait(busy):
                        busy[pipe].receive()  # type: ignore[index]
                else:
                    break
            for worker in workers:
                yield worker.job, worker.take_turn()
        finally:
            for worker in workers:
                worker.pipe.close()
            for worker in workers:
                worker.process.join()


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.job, self.is_preparing = job, True
        self._result: Any = None
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=_work, args=(job, child_pipe))
        with patch.dict(os.environ, job.variables):
            self.process.start()
        child_pipe.close()

    def held_bytes(self) -> int:
        return self.job.peak_bytes if self.is_preparing else self.job.waiting_bytes

    def receive(self) -> None:
        self.is_preparing = False
        try:
            self._result = self.pipe.recv()
        except EOFError:
            self._result = Failure("its process died")

    def take_turn(self) -> Any:
        if self._result is None:
            self.pipe.send(None)
            self.receive()
        return self._result


def _work(job: Job, pipe: Connection) -> None:
    os.dup2(2, 1)  # standard output is for the tables

    def await_turn() -> None:
        pipe.send(None)
        pipe.recv()

    try:
        result = job.run(await_turn)
    except Exception:
        result = Failure(traceback.format_exc())
    pipe.send(result)
    pipe.poll(None)  # leaving would disturb the next job's timings
