"""Gluon device functions that the sm90 kernels of several operators use."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language.extra.cuda import gdc_wait

from shared_ops.runtime.gluon_compat import barrier

_LAUNCH_DEPENDENTS = gl.constexpr("griddepcontrol.launch_dependents; mov.b32 $0, 0;")


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def signal(target):
    """One thread arrives for its partition, so all must have come this far."""
    barrier()
    mbarrier.arrive(target)


@gluon.jit
def arrive_each(target):
    """Each thread arrives once its asynchronous copies have landed.

    Plain stores also need a `signal`. Put them before both: racecheck does not always see that
    one thread's arrival covers the stores of the others.
    """
    async_copy.mbarrier_arrive(target, increment_count=False)


@gluon.jit
def publish(target):
    """For a barrier that counts each thread and one signal: copies and plain stores are ready."""
    arrive_each(target)
    signal(target)


@gluon.jit
def before_specializing():
    """Call this last before `gl.warp_specialize`.

    Triton 3.6 hands its arguments over through shared memory that slower warps may still be
    reading, such as the result of a reduction.
    """
    barrier()


@gluon.jit
def let_next_kernel_start():
    """For a next kernel that is launched with `launch_pdl`, and waits before it reads."""
    gl.inline_asm_elementwise(_LAUNCH_DEPENDENTS, "=r", [], gl.int32, False, 1)


@triton.jit
def wait_for_previous_kernel():
    """That wait, for a kernel in plain Triton."""
    gdc_wait()
