"""NVIDIA's compute-sanitizer looks for stray accesses and shared-memory races in every kernel."""

import re
import shutil
import subprocess
import sys

import psutil
import pytest

from shared_ops.runtime.usage import USAGE_DIR_VARIABLE, read_usage
from testbed.loopback import child_environment
from tests.shared_ops import sanitized
from tests.support.tensors import needs_hopper

LONGEST_SECONDS = 300
FOREIGN_KERNELS = ("at6native", "gemm", "gemv")  # PyTorch's and cuBLAS's, in the references
OPERATORS = {
    "sparse_mla": "sparse_mla_attention",
    "sparse_mla_fp8": "sparse_mla_attention",
    "sparse_mla_two_caches": "sparse_mla_attention",
    "sparse_mla_shared": "sparse_mla_attention",
    "indexer": "indexer_topk",
    "encoder": "encoder_attention",
    "jet": "jet_core",
    "layer_steps": "gated_pool",
}
PORTABLE_ONLY = {"layer_steps"}

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def sanitizer_year():
    banner = subprocess.check_output(["compute-sanitizer", "--version"], text=True)
    return int(re.search(r"Version (\d{4})", banner)[1])


def run_sanitized(tool, usage_folder, *arguments):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "8"]
    # Triton 3.8 makes a failing driver call as it loads a kernel, and ignores it. Others raise.
    sanitizer += ["--report-api-errors", "no"]
    for library in FOREIGN_KERNELS:
        sanitizer += ["--kernel-name-exclude", f"kns={library}"]
    process = psutil.Popen(
        [*sanitizer, sys.executable, "-m", sanitized.__name__, *arguments],
        # Without the caching allocator, each tensor has bounds that the sanitizer knows.
        env=child_environment(
            PYTORCH_NO_CUDA_MEMORY_CACHING="1", **{USAGE_DIR_VARIABLE: usage_folder}
        ),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        output, _ = process.communicate(timeout=LONGEST_SECONDS)
    except subprocess.TimeoutExpired:  # a kernel left running would slow all else on the GPU
        for member in (*process.children(recursive=True), process):
            member.kill()
        raise
    return process.returncode, output


@pytest.mark.parametrize(
    ("backend", "workload"),
    [("ampere" if x == "sparse_mla_shared" else "triton", x) for x in sanitized.WORKLOADS]
    + [("ampere", "sparse_mla"), ("ampere", "sparse_mla_fp8")]
    + [
        pytest.param("hopper", workload, marks=needs_hopper)
        for workload in sanitized.WORKLOADS
        if workload not in PORTABLE_ONLY
    ],
)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_nothing_is_found(tool, backend, workload, tmp_path):
    if (tool, backend) == ("racecheck", "hopper") and sanitizer_year() < 2026:
        pytest.skip("before compute-sanitizer 2026.1, racecheck misreads a warp group's barriers")
    status, output = run_sanitized(tool, str(tmp_path), workload, backend)
    assert status == 0, output[-10000:]
    assert "SUMMARY: 0 " in output
    assert (OPERATORS[workload], backend) in read_usage(tmp_path)
