"""The layouts and Gluon device functions that the kernels of several operators use."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.language.extra.cuda import gdc_wait

from shared_ops.runtime.gluon_compat import barrier

THREADS = gl.constexpr(128)  # of a warpgroup
FLAT_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # a value for each of them
VECTOR_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))  # in shared memory

_LAUNCH_DEPENDENTS = gl.constexpr("griddepcontrol.launch_dependents; mov.b32 $0, 0;")
_FROM_FIRST_LANE = gl.constexpr("shfl.sync.idx.b32 $0, $1, 0, 31, -1;")
_PREFETCH = gl.constexpr("""{
.reg .pred wanted;
setp.ne.b32 wanted, $2, 0;
@wanted prefetch.global.L2 [$1];
mov.b32 $0, 0;
}""")


@gluon.jit
def before_specializing():
    """Call this last before `gl.warp_specialize`.

    Triton 3.6 hands its arguments over through shared memory that slower warps may still be
    reading, such as the result of a reduction.
    """
    barrier()


@gluon.jit
def fence_and_sync():
    """Make all warps' writes to shared memory visible to the tensor cores and to TMA."""
    fence_async_shared()
    barrier()


@gluon.jit
def uniform(count):
    """A loop loses its uniform registers unless ptxas sees that a warp agrees on its count."""
    return gl.inline_asm_elementwise(_FROM_FIRST_LANE, "=r,r", [count], gl.int32, True, 1)


@gluon.jit
def pinned(values):
    """The same int32 values, but what is computed from them is not hoisted out of a loop.

    It would hold registers all through the loops inside that one.
    """
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], gl.int32, False, 1)


@gluon.jit
def prefetch(addresses, wanted):
    """Into the L2 cache."""
    operands = [addresses, wanted.to(gl.int32)]
    gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def let_next_kernel_start():
    """For a next kernel that is launched with `launch_pdl`, and waits before it reads."""
    gl.inline_asm_elementwise(_LAUNCH_DEPENDENTS, "=r", [], gl.int32, False, 1)


@triton.jit
def wait_for_previous_kernel():
    """That wait, for a kernel in plain Triton."""
    gdc_wait()
