"""Jobs prepare side by side and time alone, and one that fails costs only its own result."""

import os
import time
from functools import partial

from benchmarks.jobs import Failure, Job, run_jobs
from testbed import older_gpu


def meet_then_time(folder, name, others, await_turn):
    """Gives what was in the folder during its turn. It is ready only once `others` have begun."""
    (folder / name).touch()
    deadline = time.monotonic() + 60
    while not all((folder / other).exists() for other in others):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    await_turn()
    (folder / f"{name} timed").touch()
    return sorted(os.listdir(folder))


def fail(how, await_turn):
    if how == "dies":
        await_turn()
        os._exit(1)
    raise AssertionError("a wrong result")


def test_jobs_that_fit_together_share_a_wave(tmp_path):
    jobs = [
        Job(("", name), partial(meet_then_time, tmp_path, name, others), 4, 3)
        for name, others in (("a", "b"), ("b", "a"), ("c", ""))
    ]
    assert [result for _, result in run_jobs(jobs, gpu_bytes=8, cores=4)] == [
        ["a", "a timed", "b"],
        ["a", "a timed", "b", "b timed"],
        ["a", "a timed", "b", "b timed", "c", "c timed"],
    ]


def test_a_failure_spares_the_other_jobs(tmp_path):
    runs = (
        partial(fail, "raises"),
        partial(fail, "dies"),
        partial(meet_then_time, tmp_path, "a", ""),
    )
    jobs = [Job(("", ""), run, 1, 0) for run in runs]
    raised, died, timed = (result for _, result in run_jobs(jobs, gpu_bytes=1, cores=1))
    assert "a wrong result" in raised.reason
    assert died == Failure("its process died")
    assert timed == ["a", "a timed"]


def shared_memory_limit(await_turn):
    from triton.compiler import compiler

    await_turn()
    return compiler.max_shared_mem(0)


def test_a_job_can_pose_as_an_older_gpu():
    job = Job(("", ""), shared_memory_limit, 1, 0, older_gpu.variables(89))
    assert [result for _, result in run_jobs([job], gpu_bytes=1, cores=1)] == [101_376]
    assert older_gpu.VARIABLE not in os.environ
