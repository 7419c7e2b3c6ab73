"""DeepSeek V4 on vLLM's stock CUDA platform, on our kernels and in CUDA graphs."""

import pytest
import torch

from testbed.cases import deepseek_v4_reference as reference
from testbed.cases import deepseek_v4_released as released
from testbed.cases.deepseek_v4 import checkpoint
from testbed.cases.released_widths import VLLM_GIB, ask
from testbed.vllm_engine import Engine, serve
from tests.support.older_gpu import A100_BACKENDS, KERNEL_BACKENDS, a100_variables
from tests.vllm_plugin.test_sparse_mla_gpu import NEW_TOKENS, PROMPTS
from tests.vllm_plugin.test_sparse_mla_released import serve_with_no_memory_flag
from tests.vllm_plugin.test_v4 import BACKEND, CHUNK, OPERATORS

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

SIZES = ("--max-model-len", 8192, "--max-num-batched-tokens", 2048)
ROOM = ("--kv-cache-memory-bytes", 2**31)


def assert_ran_in_graphs(engine):
    assert {operator for operator, _ in engine.usage()} >= set(OPERATORS)
    assert {backend for _, backend in engine.usage()} <= KERNEL_BACKENDS
    assert "Graph capturing finished" in engine.log()


@pytest.mark.parametrize(
    ("cache_dtype", "graphs"), [("auto", "FULL_AND_PIECEWISE"), ("fp8", "FULL")]
)
def test_the_tiny_model_in_padded_graphs(cache_dtype, graphs):
    options = {"kv_cache_dtype": cache_dtype, "compilation_config": {"cudagraph_mode": graphs}}
    options |= {"attention_backend": BACKEND, "max_num_batched_tokens": CHUNK}
    with Engine(checkpoint(), **options) as engine:
        compiled = engine.kernels()
        prefilled = engine.generate(PROMPTS, 1)
        decoded = engine.generate(PROMPTS, NEW_TOKENS, prompt_logprobs=False)
        assert engine.kernels() == compiled
        assert_ran_in_graphs(engine)
    assert decoded[0].cached_tokens == 256
    for answers in (prefilled, decoded):
        reference.assert_close(answers, fp8_cache=cache_dtype == "fp8")


@pytest.mark.whole_gpu
def test_v4_flashs_widths_and_formats_with_no_memory_flag():
    flags = ("--attention-backend", BACKEND, "--kv-cache-dtype", "fp8")
    flags += ("--max-num-seqs", 64)  # at a million tokens each, 1,024 block tables take 6 GB
    with serve_with_no_memory_flag(released.checkpoint(), *flags) as server:
        answers = ask(server)
        assert_ran_in_graphs(server)
        usage = server.usage()
    capability = torch.cuda.get_device_capability()
    released.assert_close(answers, fp8_cache=True, fp8_inputs=capability >= (8, 9))
    assert ("indexer_topk", "hopper" if capability == (9, 0) else "triton") in usage


def test_v4_flashs_widths_and_formats_on_an_a100s_path_with_no_backend_flag():
    folder = released.checkpoint()
    with serve(folder, *SIZES, *ROOM, env=a100_variables(), gpu_gib=VLLM_GIB) as server:
        answers = ask(server)
        assert_ran_in_graphs(server)
        assert {"triton"} <= {backend for _, backend in server.usage()} <= A100_BACKENDS
        assert f"using --attention-backend {BACKEND}, because" in server.log()
        assert "marlin" in server.log().lower()
    released.assert_close(answers)  # Marlin multiplies in 16 bits
