"""GLM-5.3-Flash through real SGLang, against transformers."""

import pytest
import torch

from testbed.cases import glm53_reference as reference
from testbed.cases.glm53 import checkpoint
from testbed.cases.sparse_mla import VOCAB_SIZE
from testbed.logprobs import random_prompts
from testbed.pictures import as_png
from testbed.sglang_server import SglangServer

pytestmark = pytest.mark.slow

PAGE = 256
BACKEND = ("--attention-backend", "twinhull_sparse_mla")
FLAGS = ("--chunked-prefill-size", PAGE, "--skip-server-warmup")
FLOAT32 = ("--dtype", "float32")


def backends_of(server):
    operators = {*reference.OPERATORS, "prepare_latent_inputs"}
    used = {pair for pair in server.usage() if pair[0] in operators}
    assert {operator for operator, _ in used} == operators
    return {backend for _, backend in used}


def answers(server, prompts):
    """The batch; then its longest prompt from the cache."""
    batch = server.generate(prompts, reference.NEW_TOKENS, prompt_logprobs=True)
    for _ in range(2):  # the batch may have pushed it out
        (repeated,) = server.generate(prompts[:1], reference.NEW_TOKENS)
    assert repeated.cached_tokens == PAGE
    return [*batch, repeated]


def check_the_picture(server):
    inputs = reference.picture_inputs()["input_ids"][0].tolist()
    prompt = list(dict.fromkeys(inputs))  # one placeholder, which the server repeats
    (answer,) = server.generate([prompt], 6, image_data=[[as_png(reference.picture())]])
    answer.prompt = inputs
    reference.assert_matches_with_picture(answer)


@pytest.fixture(scope="module")
def server():
    """No flag names the sparse backend, and the cache holds five pages."""
    pools = ("--max-total-tokens", 5 * PAGE, "--chunked-prefill-size", 2 * PAGE)
    tower = ("--mm-attention-backend", "twinhull")
    with SglangServer(checkpoint(), *FLAGS, *FLOAT32, *pools, *tower) as started:
        yield started


def test_one_rank_cold_and_from_a_state_kept_inside_a_chunk(server):
    for answer in answers(server, reference.prompts()):
        reference.assert_matches(answer)
    assert backends_of(server) == {"reference"}


def test_a_state_kept_while_decoding_serves_a_later_request(server):
    server.flush_cache()
    (first,) = server.generate(reference.prompts()[1:2], reference.NEW_TOKENS)
    (later,) = server.generate([first.sequence[:-2]], 2)
    assert later.cached_tokens == PAGE
    reference.assert_matches(later)


def test_retracted_requests_resume(server):
    server.flush_cache()
    needs_another_page = reference.prompts()[1]
    for answer in server.generate([needs_another_page] * 4, reference.NEW_TOKENS):
        reference.assert_matches(answer)
    assert server.retractions()


def test_a_picture(server):
    check_the_picture(server)
    assert ("encoder_attention", "reference") in server.usage()


@pytest.mark.parametrize("ranks", ["--tp", pytest.param("--pp-size", marks=pytest.mark.exhaustive)])
def test_two_ranks(ranks):
    """Its longest prompt takes two chunks."""
    prompts = reference.prompts()[::2]
    with SglangServer(checkpoint(), *BACKEND, *FLAGS, *FLOAT32, ranks, 2) as server:
        served = answers(server, prompts)
        assert backends_of(server) == {"reference"}
        check_the_picture(server)
    for answer in served:
        reference.assert_matches(answer)


def test_bfloat16_with_fp8_weights_and_the_fp8_cache():
    """The longer prompt is one chunk that is long enough to have its rows decoded first."""
    flags = (*FLAGS, "--kv-cache-dtype", "fp8_e4m3", "--chunked-prefill-size", 2048)
    with SglangServer(checkpoint(block_fp8=True), *flags) as server:
        served = server.generate(random_prompts((1030, 70), VOCAB_SIZE), 4, prompt_logprobs=True)
        assert ("read_mla_cache", "reference") in server.usage()
    reference.assert_close(served, torch.bfloat16, fp8_cache=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="resolves on the CPU platform")
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--speculative-algorithm", "NEXTN"), "--speculative-algorithm"),
        (("--enable-hierarchical-cache",), "--enable-hierarchical-cache"),
        (("--tp", 2, "--attn-dp-size", 2), "--attn-dp-size"),
        (("--pp-size", 3), "each stage needs a linear and a sparse layer"),
        (("--json-model-override-args", '{"text_config": {"mhc": false}}'), "mhc=False"),
        (("--json-model-override-args", '{"index_topk": 64}'), "outside text_config"),
    ],
)
def test_what_is_not_served_is_refused_by_name(resolve, flags, named):
    with pytest.raises(ValueError, match=f"twinhull: .*{named}"):
        resolve(checkpoint(), *flags)
