"""Several jobs in one program of the kernel for many heads. A job is a token's block of heads.

In a long batch a program goes on to the job that lies one grid further, whose rows and queries
arrive while the last one ends. The ring's steps count on across jobs, and every job has at least
one: its output leaves through the tiles of its last.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.gluon_helpers import (
    FLAT_LAYOUT,
    THREADS,
    let_next_kernel_start,
    pinned,
    prefetch,
    uniform,
)
from shared_ops.runtime.pipeline import acquire, commit, release_together, wait_full
from shared_ops.sparse_mla.kernels.common import job_place
from shared_ops.sparse_mla.kernels.hopper_selection import (
    Selection,
    columns_of,
    select,
    start_scanning,
)

HEADS = gl.constexpr(64)  # of a job
_SLOTS_A_PREFETCH = gl.constexpr(16)


class Jobs(NamedTuple):
    """The first job needs none of the pipelines: their step 0 belongs to the second."""

    count: Any  # of the whole launch, or None for one in each program
    heads: Any  # of a token
    header: Any  # [1]: the next job's steps, from the producer
    headers: Any  # its pipeline
    queries: Any  # the pipeline of the next job's queries, from the second consumer to the first


@gluon.jit
def _job(index):
    return gl.program_id(0) + index * gl.num_programs(0)


@gluon.jit
def has_job(jobs, index):
    """Whether this program has a job after its first `index`."""
    return index == 0 if jobs.count is None else _job(index) < jobs.count


@gluon.jit
def place_of(jobs, index):
    return job_place(_job(index), jobs.heads, HEADS)


@gluon.jit
def next_steps(jobs, index):
    """For a consumer that has ended this job: the next one's steps with a valid row, if any."""
    steps = 0
    if has_job(jobs, index + 1):
        stage = wait_full(jobs.headers, index)
        steps = gl.sum(jobs.header.load(FLAT_LAYOUT), 0)
        release_together(jobs.headers, stage)
    return uniform(steps)


@gluon.jit
def _prefetch_slots(columns):
    for i in gl.static_range(len(columns)):
        wanted = columns[i].start + pinned(gl.arange(0, THREADS, FLAT_LAYOUT)) * _SLOTS_A_PREFETCH
        prefetch(columns[i].indices + wanted, wanted < columns[i].end)


@gluon.jit
def produce_jobs(
    ring, caches, selection, jobs, split_size,
    GATHER: gl.constexpr, HAS_ROPE: gl.constexpr, RATIOS: gl.constexpr,
):  # fmt: skip
    """`selection` is that of the first job."""
    let_next_kernel_start()
    index = 0
    while has_job(jobs, index):
        stop = gl.maximum(selection.stop, selection.start + 1)
        columns = selection.columns
        if has_job(jobs, index + 1):
            token, _ = place_of(jobs, index + 1)
            columns = columns_of(caches, token, split_size, len(columns) > 1)
            _prefetch_slots(columns)
        at_least_one = Selection(selection.columns, selection.start, selection.turn, stop)
        GATHER(ring, caches, at_least_one, HAS_ROPE, RATIOS)
        if has_job(jobs, index + 1):
            barrier()  # the count's scratch memory may be where the bytes of fp8 rows waited
            selection = select(caches, columns, start_scanning(columns), stop)
            stage = acquire(jobs.headers, index)
            jobs.header.store(gl.full([1], selection.stop - stop, gl.int32, FLAT_LAYOUT))
            commit(jobs.headers, stage)
        index += 1
