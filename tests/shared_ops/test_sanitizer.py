"""NVIDIA's compute-sanitizer finds no stray access and no shared-memory race in any kernel."""

import shutil
import subprocess
import sys

import pytest

from tests.shared_ops import sanitized
from tests.support.loopback import child_environment

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit"),
]


@pytest.mark.parametrize("workload", sanitized.WORKLOADS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_nothing_is_found(tool, workload):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "8"]
    sanitizer += ["--kernel-name-exclude", "kns=at6native"]  # PyTorch's own
    run = subprocess.run(
        [*sanitizer, sys.executable, "-m", sanitized.__name__, workload],
        # Without the caching allocator, each tensor has bounds that the sanitizer knows.
        env=child_environment(PYTORCH_NO_CUDA_MEMORY_CACHING="1"),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-4000:]
    assert "ran on triton" in run.stdout
