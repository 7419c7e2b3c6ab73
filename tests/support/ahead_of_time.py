"""Compiling an operator's kernels for a GPU that is not here.

    launches = compile_launches(some_function, arch=80)

runs `some_function()`, a module-level function, in a child process where each Triton launch
compiles for that GPU and runs nothing. The function calls public operators with CPU tensors and a
named backend, so what compiles is exactly what that GPU would be given.
"""

import os
import pkgutil
import re
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pytest

from shared_ops.runtime import devices
from testbed import forks
from testbed.loopback import child_environment

GPUS = {
    80: devices.Gpu(80, 108, 166_912),
    86: devices.Gpu(86, 84, 101_376),
    89: devices.Gpu(89, 142, 101_376),
    90: devices.Gpu(90, 132, 232_448),
    100: devices.Gpu(100, 148, 232_448),
    120: devices.Gpu(120, 188, 101_376),
    121: devices.Gpu(121, 48, 101_376),
}
# sm121 gets the tiles and instructions of sm120, and without fp8 so does sm89 those of sm86.
UNLIKE_GPUS = (80, 86, 89, 90, 100, 121)
UNLIKE_WITHOUT_FP8 = (80, 86, 90, 100, 121)
_TENSOR_MEMORY_COLUMNS = 512
_ROOT = Path(__file__).parents[2]
TRITON_RELEASES = [f"{major}.{minor}" for major, minor in devices.TRITON_RELEASES]


class Launch(NamedTuple):
    kernel: str
    binary: str  # equal for launches that share one compilation
    shared_memory: int
    tensor_memory: int


def cases(values, *others):
    """A test's parameters for each GPU or Triton release. `make test` leaves out three.

    Those are the portable kernels on sm90 and sm100, which have the most shared memory, and the
    Triton that no supported engine installs.
    """
    rare = (90, 100, TRITON_RELEASES[0])
    return [pytest.param(x, *others, marks=[pytest.mark.exhaustive] * (x in rare)) for x in values]


def path_of_triton(release):
    """The `triton_path` for one of TRITON_RELEASES: None if that is the installed one."""
    if version("triton").startswith(f"{release}."):
        return None
    path = _ROOT / f".cache/wheels/triton-{release}.0"
    assert path.exists(), f"Triton {release} is missing: run `make wheels`"
    return path


def compile_launches(function, arch, *args, triton_path=None):
    """Every launch that `function(*args)` makes, in order. `triton_path` picks another Triton."""
    target = f"{function.__module__}:{function.__name__}"
    return forks.call(__name__, _compile, target, arch, args, triton_path, child_environment())


def assert_fit(launches, arch):
    assert launches, "nothing was launched"
    for launch in launches:
        assert launch.shared_memory <= GPUS[arch].shared_memory, launch
        assert launch.tensor_memory <= _TENSOR_MEMORY_COLUMNS, launch


def pretend_gpu(arch):
    """From now on, launches in this process only compile. Returns the list that collects them."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel

    class AbsentGpu:
        def get_current_target(self):
            return GPUTarget("cuda", arch, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    compiled = []
    triton.runtime.driver.set_active(AbsentGpu())
    CompiledKernel.__getitem__ = lambda kernel, grid: lambda *args: compiled.append(kernel)
    devices._probe = lambda device: GPUS[arch]
    devices._runs_triton = lambda device: True
    return compiled


def _assert_barrier_before_specializing(kernel):
    """Without one, a slow warp may read the partitions' arguments as a reduction's result."""
    before, specializes, _ = kernel.asm["ttgir"].partition("ttg.warp_specialize")
    if specializes:
        last = re.findall(r"^ +(?:%\S+ = )?\"?((?:gpu|tt\w*)\.\w+)", before, re.MULTILINE)[-1]
        assert last in ("gpu.barrier", "ttg.barrier"), f"{kernel.name} specializes after {last}"


def _compile(target, arch, args, triton_path, environment):
    assert "triton" not in sys.modules, "it would be the installed one, and interpret"
    os.environ.clear()
    os.environ.update(environment, TRITON_DISABLE_LINE_INFO="1")  # a fifth of a compilation
    if triton_path:
        sys.path.insert(0, str(triton_path))
    compiled = pretend_gpu(arch)
    pkgutil.resolve_name(target)(*args)
    for kernel in compiled:
        _assert_barrier_before_specializing(kernel)
    return [
        Launch(k.name, k.hash, k.metadata.shared, getattr(k.metadata, "tmem_size", 0) or 0)
        for k in compiled
    ]
