"""DeepSeek V3.2 and GLM-5.2-FP8 at their released widths, served as their users would."""

import pytest

from testbed.cases import sparse_mla_released as released
from testbed.cases.released_widths import ask
from testbed.vllm_engine import serve
from tests.support.older_gpu import A100_BACKENDS, a100_variables, fastest_sparse_kernels
from tests.vllm_plugin.test_sparse_mla import BACKEND
from tests.vllm_plugin.test_sparse_mla_gpu import assert_ran_in_graphs

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.parametrize("name", released.RELEASES)]


@pytest.mark.whole_gpu
def test_with_no_memory_flag(name):
    with serve(released.checkpoint(name), "--attention-backend", BACKEND, defaults={}) as server:
        answers = ask(server)
        assert_ran_in_graphs(server)
        log, usage = server.log(), server.usage()
    released.assert_close(name, answers)
    assert "Extended KV cache" in log
    assert fastest_sparse_kernels() <= usage


def test_on_an_a100s_path_with_no_backend_flag(name):
    flags = ("--max-model-len", 8192, "--max-num-batched-tokens", 2048)
    with serve(released.checkpoint(name), *flags, env=a100_variables()) as server:
        answers = ask(server)
        assert_ran_in_graphs(server)
        assert {backend for _, backend in server.usage()} == A100_BACKENDS
        assert f"using --attention-backend {BACKEND}, because" in server.log()
        assert "marlin" in server.log().lower()
    released.assert_close(name, answers, fp8_inputs=False)  # Marlin multiplies in 16 bits
