"""NVIDIA's compute-sanitizer looks for stray accesses and shared-memory races in every kernel."""

import shutil
import subprocess
import sys

import pytest

from shared_ops.runtime.devices import gluon_refusal
from tests.shared_ops import sanitized
from tests.support.loopback import child_environment

LONGEST_SECONDS = 120

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit"),
]


@pytest.mark.parametrize("workload", sanitized.WORKLOADS)
@pytest.mark.parametrize("backend", ["triton", "hopper"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_nothing_is_found(tool, backend, workload):
    if backend == "hopper" and (refusal := gluon_refusal(sanitized.GPU)):
        pytest.skip(refusal)
    # `timeout` ends the whole process group: a kernel left running slows all else on the GPU.
    sanitizer = ["timeout", "--signal=KILL", str(LONGEST_SECONDS), "compute-sanitizer"]
    sanitizer += ["--tool", tool, "--error-exitcode", "1", "--print-limit", "8"]
    sanitizer += ["--kernel-name-exclude", "kns=at6native"]  # PyTorch's own
    run = subprocess.run(
        [*sanitizer, sys.executable, "-m", sanitized.__name__, workload, backend],
        # Without the caching allocator, each tensor has bounds that the sanitizer knows.
        env=child_environment(PYTORCH_NO_CUDA_MEMORY_CACHING="1"),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-4000:]
    assert f"ran on {backend}" in run.stdout
