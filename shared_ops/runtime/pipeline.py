"""The pipeline between the producer and the consumers of every warp-specialised kernel, in Gluon.

A pipeline guards a ring of shared-memory stages with two mbarriers each. Both sides count steps
from 0, and a step's number gives its stage and its barriers' phase:

    producer:  stage = acquire(pipeline, step); fill that stage; commit(pipeline, stage)
    consumer:  stage = wait_full(pipeline, step); read that stage; release(pipeline, stage)

The kernel owns the stages' buffers, and indexes them by stage.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from shared_ops.runtime.gluon_compat import barrier


class Pipeline(NamedTuple):
    full: Any  # [stages] of mbarriers
    empty: Any


@gluon.jit
def _new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def new_pipeline(STAGES: gl.constexpr, FILLS: gl.constexpr, CONSUMERS: gl.constexpr):
    """A stage is full after FILLS arrivals, and empty again after CONSUMERS releases.

    `commit_copies` counts once for each thread, and `commit_stores` or a TMA's `expect` once.
    With no CONSUMERS, another pipeline must guard the stages' reuse: never acquire or release.
    """
    full = _new_barriers(STAGES, FILLS)
    return Pipeline(full, _new_barriers(STAGES, CONSUMERS) if CONSUMERS else full)


@gluon.jit
def stage_of(pipeline, step):
    return (gl.cast(step, gl.uint32) % pipeline.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(pipeline, step):
    return (gl.cast(step, gl.uint32) // pipeline.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def acquire(pipeline, step):
    """Wait until the consumers have released this step's stage, and return it."""
    stage = stage_of(pipeline, step)
    mbarrier.wait(pipeline.empty.index(stage), _phase_of(pipeline, step) ^ 1)
    return stage


@gluon.jit
def commit_copies(pipeline, stage):
    """Each thread arrives once its asynchronous copies have landed."""
    async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)


@gluon.jit
def commit_stores(pipeline, stage):
    """One thread arrives for the producer, once all its threads have made their plain stores."""
    barrier()
    mbarrier.arrive(pipeline.full.index(stage))


@gluon.jit
def commit(pipeline, stage):
    """Both. Make plain stores before it even where nothing is copied.

    racecheck does not always see that one thread's arrival covers the stores of the others.
    """
    commit_copies(pipeline, stage)
    commit_stores(pipeline, stage)


@gluon.jit
def wait_full(pipeline, step, wanted=True):
    """Wait until this step's stage is full, and return it. Unless `wanted`, return at once."""
    stage = stage_of(pipeline, step)
    mbarrier.wait(pipeline.full.index(stage), _phase_of(pipeline, step), wanted)
    return stage


@gluon.jit
def release(pipeline, stage, SYNC: gl.constexpr = True, wanted=True):
    """One thread arrives for its consumer. Without SYNC, its warps must just have met a barrier."""
    if SYNC:
        barrier()
    mbarrier.arrive(pipeline.empty.index(stage), pred=wanted)


@gluon.jit
def release_together(pipeline, stage):
    """`release`, in a form that racecheck sees cover every thread's loads.

    Each thread adds an arrival and makes it, so the barrier's count is that of `release`.
    """
    async_copy.mbarrier_arrive(pipeline.empty.index(stage), increment_count=True)
    release(pipeline, stage)


@gluon.jit
def commit_stores_together(pipeline, stage, wanted):
    """`commit_stores`, in that form if `wanted`. The stage then awaits every copy begun so far."""
    if wanted:
        async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=True)
    commit_stores(pipeline, stage)
