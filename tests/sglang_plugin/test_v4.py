"""DeepSeek V4 through real SGLang, against transformers."""

from importlib.util import find_spec

import pytest
import torch

from testbed.cases import deepseek_v4_reference as reference
from testbed.cases.deepseek_v4 import checkpoint
from testbed.sglang_server import SglangServer

pytestmark = pytest.mark.slow

PAGE = 256
BACKEND = ("--attention-backend", "twinhull_sparse_mla")
FLAGS = (*BACKEND, "--chunked-prefill-size", PAGE, "--skip-server-warmup")
FLOAT32 = ("--dtype", "float32")
OPERATORS = {
    *("sparse_mla_attention", "write_mla_cache", "write_index_cache", "indexer_topk"),
    *("gated_pool", "apply_rope", "mhc_pre", "mhc_post", "mhc_head", "routed_experts"),
}


def answers(server):
    """Cold, with the longest in two chunks. Then from a page that prefill filled, and decode."""
    cold = server.generate(reference.prompts(), reference.NEW_TOKENS, prompt_logprobs=True)
    cached = [
        server.complete(cold[0].prompt, reference.NEW_TOKENS),
        server.complete(cold[1].sequence[:-3], 3),
    ]
    assert [answer.cached_tokens for answer in cold + cached] == [0, 0, 0, PAGE, PAGE]
    return cold + cached


def backends_of(server):
    used = {(operator, backend) for operator, backend in server.usage() if operator in OPERATORS}
    assert {operator for operator, _ in used} == OPERATORS
    return {backend for _, backend in used}


@pytest.fixture(scope="module")
def one_rank():
    """It retracts a request every few steps, and has fewer window pages than the tests fill."""
    env = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "5"}
    flags = (*FLAGS, *FLOAT32, "--max-total-tokens", 16 * PAGE, "--swa-full-tokens-ratio", 0.5)
    with SglangServer(checkpoint(), *flags, env=env) as server:
        yield server


def test_short_prompts_match_transformers(one_rank):
    for answer in one_rank.generate(reference.prefixes(), 1):
        reference.assert_matches(answer)
    assert backends_of(one_rank) == {"reference"}


def test_retracted_and_cached_requests_match_transformers(one_rank):
    one_rank.flush_cache()
    for answer in answers(one_rank):
        reference.assert_matches(answer)
    assert "Testing retraction" in one_rank.log()


def test_embeddings_are_refused_since_experts_need_token_ids(one_rank):
    body = {"query": [3, 9], "items": [[4]], "label_token_ids": [5], "embed_override_token_id": 9}
    reply = one_rank.request("/v1/score", body | {"query_embed_overrides": [[0.5] * 256]})
    assert reply.status_code == 400
    assert "picks experts by token id" in reply.text


def test_a_chat_without_an_encoder_or_a_template_is_refused(one_rank):
    if find_spec("deepseek_recipe"):
        pytest.skip("SGLang's encoder is installed")
    messages = [{"role": "user", "content": "w3"}]
    reply = one_rank.request("/v1/chat/completions", {"model": "model", "messages": messages})
    assert reply.status_code == 400
    assert "template" in reply.text


@pytest.mark.parametrize(
    ("experts", "ranks"),
    [("fp4", ("--tp", 2)), pytest.param("fp8", ("--pp-size", 2), marks=pytest.mark.exhaustive)],
    ids=["mxfp4-tensor-parallel", "fp8-a-stage-begins-at-a-hashed-layer"],
)
def test_the_released_formats_on_two_ranks_match_transformers(experts, ranks):
    with SglangServer(checkpoint(experts), *FLAGS, *FLOAT32, *ranks) as server:
        for answer in answers(server):
            reference.assert_matches(answer)
        assert backends_of(server) == {"reference"}
        assert server.stop()


def test_fp8_cache_is_as_close_as_its_rounding_allows():
    with SglangServer(checkpoint(), *FLAGS, *FLOAT32, "--kv-cache-dtype", "fp8_e4m3") as server:
        reference.assert_close(answers(server), torch.float32, fp8_cache=True)
        assert backends_of(server) == {"reference"}


@pytest.mark.parametrize(
    "pools",
    [
        ("--max-total-tokens", 2 * PAGE),
        ("--max-total-tokens", 16 * PAGE, "--swa-full-tokens-ratio", 0.15),
    ],
    ids=["entries", "windows"],
)
def test_a_cache_that_admits_no_request_stops_the_server(pools):
    server = SglangServer(checkpoint(), *FLAGS, *pools)
    with pytest.raises(RuntimeError, match="admits no request"), server:
        pass
