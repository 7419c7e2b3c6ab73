"""GLM-5.3-Flash at its released widths on vLLM's stock CUDA platform, in CUDA graphs."""

import pytest
import torch

from testbed.cases import glm53_released as released
from testbed.cases.glm53_reference import OPERATORS
from testbed.cases.released_widths import VLLM_GIB, ask
from testbed.vllm_engine import DEFAULTS, serve
from tests.support.older_gpu import (
    A100_BACKENDS,
    KERNEL_BACKENDS,
    a100_variables,
    fastest_sparse_kernels,
)
from tests.vllm_plugin.test_glm53 import BACKEND

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu,
    pytest.mark.parametrize("cache_dtype", ["auto", "fp8"]),
]

# Three prompts, so that a graph is replayed with padding; and chunks that end inside pools.
FLAGS = ("--language-model-only", "--max-model-len", 8192, "--max-num-batched-tokens", 2047)
MEMORY = DEFAULTS | {"kv_cache_memory_bytes": 2**29}


def served(*flags, env=None):
    """The answers, the backends that ran, and the log."""
    folder = released.checkpoint()
    with serve(folder, *FLAGS, *flags, env=env, defaults=MEMORY, gpu_gib=VLLM_GIB) as server:
        answers, usage, log = ask(server), server.usage(), server.log()
    assert "Graph capturing finished" in log
    assert {operator for operator, _ in usage} >= OPERATORS
    assert {backend for _, backend in usage} <= KERNEL_BACKENDS
    return answers, usage, log


def test_on_the_fastest_kernels(cache_dtype):
    answers, usage, _ = served("--attention-backend", BACKEND, "--kv-cache-dtype", cache_dtype)
    capability = torch.cuda.get_device_capability()
    released.assert_close(answers, cache_dtype == "fp8", fp8_inputs=capability >= (8, 9))
    assert fastest_sparse_kernels() <= usage


def test_on_an_a100s_path_with_no_backend_flag(cache_dtype):
    answers, usage, log = served("--kv-cache-dtype", cache_dtype, env=a100_variables())
    released.assert_close(answers, cache_dtype == "fp8", fp8_inputs=False)  # Marlin's are 16-bit
    assert {"triton"} <= {backend for _, backend in usage} <= A100_BACKENDS
    assert f"using --attention-backend {BACKEND}, because" in log
