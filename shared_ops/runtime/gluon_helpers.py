"""Gluon device functions that the sm90 kernels of several operators use."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from shared_ops.runtime.gluon_compat import barrier

_LAUNCH_DEPENDENTS = gl.constexpr("griddepcontrol.launch_dependents; mov.b32 $0, 0;")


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
