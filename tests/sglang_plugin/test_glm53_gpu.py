"""GLM-5.3-Flash at its released widths on SGLang's stock CUDA platform, in decode graphs."""

import pytest
import torch

from testbed.cases import glm53_released as released
from testbed.cases.released_widths import ON_SGLANG, ask
from testbed.sglang_server import SglangServer
from tests.sglang_plugin.test_glm53 import BACKEND, backends_of
from tests.support.older_gpu import A100_BACKENDS, KERNEL_BACKENDS, a100_variables

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu,
    pytest.mark.parametrize("cache_dtype", ["auto", "fp8_e4m3"]),
]

FLAGS = ("--chunked-prefill-size", 2048, "--context-length", 8192, "--decode-log-interval", 1)
FLAGS += ("--mm-attention-backend", "twinhull")  # on Hopper, SGLang's own needs FlashAttention 3


def served(*flags, env=None):
    """The answers, and the backends that ran."""
    folder = released.checkpoint()
    with SglangServer(folder, *FLAGS, *flags, env=env, **ON_SGLANG) as server:
        answers = ask(server)
        assert server.replayed_graphs()
        return answers, backends_of(server)


def test_on_the_fastest_kernels(cache_dtype):
    answers, backends = served(*BACKEND, "--kv-cache-dtype", cache_dtype)
    capability = torch.cuda.get_device_capability()
    released.assert_close(answers, cache_dtype != "auto", fp8_inputs=capability >= (8, 9))
    assert backends <= KERNEL_BACKENDS
    assert ("hopper" in backends) == (capability == (9, 0))


def test_on_an_a100s_path_with_no_backend_flag(cache_dtype):
    answers, backends = served("--kv-cache-dtype", cache_dtype, env=a100_variables())
    released.assert_close(answers, cache_dtype != "auto", fp8_inputs=False)
    assert {"triton"} <= backends <= A100_BACKENDS
