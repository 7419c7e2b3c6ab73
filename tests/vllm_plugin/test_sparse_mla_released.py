"""DeepSeek V3.2 and GLM-5.2-FP8 at their released widths, served as their users would."""

import pytest

from testbed.cases import sparse_mla_released as released
from testbed.cases.released_widths import VLLM_GIB, ask
from testbed.gpu_memory import WHOLE_GPU
from testbed.vllm_engine import serve
from tests.support.older_gpu import A100_BACKENDS, a100_variables, fastest_sparse_kernels
from tests.vllm_plugin.test_sparse_mla import BACKEND
from tests.vllm_plugin.test_sparse_mla_gpu import assert_ran_in_graphs

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.parametrize("name", released.RELEASES)]


def serve_with_no_memory_flag(folder, *flags):
    """That server must wait for the whole GPU, so a small one compiles its kernels meanwhile."""
    small = {"kv_cache_memory_bytes": 3 * 2**30, "gpu_memory_utilization": 0.05}
    small |= {"max_num_batched_tokens": 2048, "max_num_seqs": 256}  # with the same graphs
    with serve(folder, *flags, defaults=small, gpu_gib=VLLM_GIB + 3) as server:
        ask(server)
    return serve(folder, *flags, defaults={}, gpu_gib=WHOLE_GPU)


@pytest.mark.whole_gpu
def test_with_no_memory_flag(name):
    flags = ("--attention-backend", BACKEND)
    with serve_with_no_memory_flag(released.checkpoint(name), *flags) as server:
        answers = ask(server)
        assert_ran_in_graphs(server)
        log, usage = server.log(), server.usage()
    released.assert_close(name, answers)
    assert "Extended KV cache" in log
    assert fastest_sparse_kernels() <= usage


def test_on_an_a100s_path_with_no_backend_flag(name):
    flags = ("--max-model-len", 8192, "--max-num-batched-tokens", 2048)
    with serve(released.checkpoint(name), *flags, env=a100_variables(), gpu_gib=VLLM_GIB) as server:
        answers = ask(server)
        assert_ran_in_graphs(server)
        assert {backend for _, backend in server.usage()} == A100_BACKENDS
        assert f"using --attention-backend {BACKEND}, because" in server.log()
        assert "marlin" in server.log().lower()
    released.assert_close(name, answers, fp8_inputs=False)  # Marlin multiplies in 16 bits
