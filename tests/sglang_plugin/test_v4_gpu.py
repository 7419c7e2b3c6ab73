"""DeepSeek V4, and quantised experts, in SGLang on our kernels and in decode CUDA graphs."""

import pytest
import torch

from testbed.cases import deepseek_v4_reference as reference
from testbed.cases import deepseek_v4_released as released
from testbed.cases import sparse_mla, sparse_mla_reference
from testbed.cases.deepseek_v4 import checkpoint
from testbed.cases.released_widths import ON_SGLANG, ask
from testbed.sglang_server import SglangServer
from tests.sglang_plugin import test_sparse_mla
from tests.sglang_plugin.test_v4 import BACKEND, FLAGS, answers, backends_of
from tests.support.older_gpu import A100_BACKENDS, KERNEL_BACKENDS, a100_variables

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

LOGGED = ("--decode-log-interval", 1)
FP8_CACHE = ("--kv-cache-dtype", "fp8_e4m3")
LONG_PROMPTS = ("--chunked-prefill-size", 2048, "--context-length", 8192)


@pytest.mark.parametrize(("cache", "stock"), [("auto", False), ("fp8_e4m3", True)])
def test_the_tiny_model_in_padded_graphs(cache, stock):
    flags = (*FLAGS, *LOGGED, "--kv-cache-dtype", cache)
    with SglangServer(checkpoint(), *flags, gpu=True, stock=stock) as server:
        compiled = server.kernels()
        served = answers(server)
        assert backends_of(server) <= KERNEL_BACKENDS
        assert server.replayed_graphs()
        assert server.kernels() == compiled
    reference.assert_close(served, fp8_cache=cache != "auto")


def test_v4_flashs_widths_and_formats():
    flags = (*BACKEND, *LOGGED, *FP8_CACHE, *LONG_PROMPTS)
    with SglangServer(released.checkpoint(), *flags, **ON_SGLANG) as server:
        served = ask(server)
        assert backends_of(server) <= KERNEL_BACKENDS
        assert server.replayed_graphs()
        usage = server.usage()
    capability = torch.cuda.get_device_capability()
    assert ("indexer_topk", "hopper" if capability == (9, 0) else "triton") in usage
    released.assert_close(served, fp8_cache=True, fp8_inputs=capability >= (8, 9))


def test_v4_flashs_widths_and_formats_on_an_a100s_path_with_no_backend_flag():
    model, flags = released.checkpoint(), (*LOGGED, *LONG_PROMPTS)
    with SglangServer(model, *flags, env=a100_variables(), **ON_SGLANG) as server:
        served = ask(server)
        assert {"triton"} <= backends_of(server) <= A100_BACKENDS
        assert server.replayed_graphs()
    released.assert_close(served)


def test_v32s_block_fp8_experts_on_an_a100s_path():
    family = "deepseek_v32"
    model, flags = sparse_mla.checkpoint(family, block_fp8=True), (*test_sparse_mla.FLAGS, *LOGGED)
    with SglangServer(model, *flags, gpu=True, stock=True, env=a100_variables()) as server:
        served = test_sparse_mla.answers(server, family)
        assert ("routed_experts", "triton") in server.usage()
        assert server.replayed_graphs()
    sparse_mla_reference.assert_close(family, served)
