"""DeepSeek V3.2 and GLM-5 through real SGLang, against transformers."""

import pytest
import torch

from testbed.cases import sparse_mla_reference as reference
from testbed.cases import sparse_mla_released as released
from testbed.cases.released_widths import ON_SGLANG, ask
from testbed.cases.sparse_mla import checkpoint
from testbed.sglang_server import SglangServer
from tests.support.load import run_load
from tests.support.older_gpu import KERNEL_BACKENDS

pytestmark = pytest.mark.slow

BACKEND = ("--attention-backend", "twinhull_sparse_mla")
FLAGS = (*BACKEND, "--chunked-prefill-size", 64)
FLOAT32 = ("--dtype", "float32")
FP8_CACHE = ("--kv-cache-dtype", "fp8_e4m3")
OPERATORS = {
    *("prepare_latent_inputs", "prepare_index_inputs"),
    *("indexer_topk", "sparse_mla_attention"),
}


def answers(server, family):
    """The batch, whose longest prompt takes three chunks; then that prompt from the cache."""
    prompts = reference.prompts(family)
    batch = server.generate(prompts, reference.NEW_TOKENS, prompt_logprobs=True)
    repeated = server.complete(prompts[0], reference.NEW_TOKENS)
    assert repeated.cached_tokens == 128
    return [*batch, repeated]


def backends_of(server):
    used = {(operator, backend) for operator, backend in server.usage() if operator in OPERATORS}
    assert {operator for operator, _ in used} == OPERATORS
    return {backend for _, backend in used}


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("deepseek_v32", ("--tp", 2)),
        ("glm_moe_dsa", ("--pp-size", 2)),
    ],
    ids=["tensor-parallel", "a-stage-begins-at-a-shared-layer"],
)
def test_two_ranks_match_transformers(family, ranks):
    env = {"SGLANG_PP_LAYER_PARTITION": "1,3"} if "--pp-size" in ranks else {}
    with SglangServer(checkpoint(family), *FLAGS, *FLOAT32, *ranks, env=env) as server:
        for answer in answers(server, family):
            reference.assert_matches(family, answer)
        assert backends_of(server) == {"reference"}
        assert server.stop()


def test_one_rank_matches_transformers_and_holds_under_load():
    family = "glm_moe_dsa"
    with SglangServer(checkpoint(family), *FLAGS, *FLOAT32, "--max-total-tokens", 512) as server:
        for answer in answers(server, family):
            reference.assert_matches(family, answer)
        run_load(server, reference.jobs(family))
        # SGLang alone would never admit a prompt that reaches into the last two pages.
        assert len(server.generate([[5] * 384], 1)[0].tokens) == 1
        for length in (385, 500):
            with pytest.raises(RuntimeError, match=r"400.*exceeds the KV memory budget"):
                server.generate([[5] * length], 1)


def test_fp8_cache_is_as_close_as_its_rounding_allows():
    family = "deepseek_v32"
    with SglangServer(checkpoint(family), *FLAGS, *FP8_CACHE) as server:
        reference.assert_close(family, answers(server, family), torch.bfloat16, fp8_cache=True)
        assert backends_of(server) == {"reference"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "cache", "stock"),
    [
        ("deepseek_v32", "fp8_e4m3", True),
        ("glm_moe_dsa", "fp8_e4m3", True),
        ("glm_moe_dsa", "auto", False),
    ],
)
def test_on_kernels_with_decode_graphs(family, cache, stock):
    flags = (*FLAGS, "--kv-cache-dtype", cache, "--decode-log-interval", 1)
    with SglangServer(checkpoint(family), *flags, gpu=True, stock=stock) as server:
        compiled = server.kernels()
        reference.assert_close(family, answers(server, family), fp8_cache=cache != "auto")
        assert backends_of(server) <= KERNEL_BACKENDS
        assert server.replayed_graphs()
        assert server.kernels() == compiled


@pytest.mark.gpu
@pytest.mark.parametrize("name", released.RELEASES)
def test_the_released_widths_on_the_stock_platform(name):
    flags = (*BACKEND, "--chunked-prefill-size", 2048, "--decode-log-interval", 1)
    with SglangServer(released.checkpoint(name), *flags, **ON_SGLANG) as server:
        served = ask(server)
        assert backends_of(server) <= KERNEL_BACKENDS
        assert server.replayed_graphs()
    released.assert_close(name, served)
