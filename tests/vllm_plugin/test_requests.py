"""No request ends a server on the CPU platform: it gets the right answer, or a 4xx."""

import pytest
import transformers

from testbed.cases import tiny_llama
from testbed.cases.tiny_llama import VOCAB_SIZE
from testbed.logprobs import reference_logprobs
from testbed.server import completion_body
from testbed.vllm_engine import FORK, ON_GPU, serve
from tests.support.api import (
    PROMPT,
    TOLERANCE,
    CommonRequests,
    assert_refused,
    best_beams,
    choices,
    greedy,
    tokens,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="vLLM has its own device")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def model(folder):
    return tiny_llama.write_checkpoint(folder)


@pytest.fixture(scope="module")
def server(folder, model):
    """With GPUs hidden, as the docs advise, and without a C++ compiler."""
    env = FORK | {"CUDA_VISIBLE_DEVICES": "", "CXX": str(folder / "absent")}
    with serve(folder, "--enable-scale-out", env=env) as server:
        yield server
        assert ("dense_attention", "reference") in server.usage()


class TestRequests(CommonRequests):
    def test_beam_search(self, server, model):
        beams = choices(server, 4, use_beam_search=True, n=3, logprobs=None)
        assert [beam["token_ids"][-4:] for beam in beams] == best_beams(model, 3, 4)

    def test_allowed_tokens(self, server, model):
        others = transformers.SuppressTokensLogitsProcessor(list(range(10, VOCAB_SIZE)))
        assert tokens(server, allowed_token_ids=list(range(10))) == greedy(model, adjust=others)

    def test_bad_words(self, server):
        assert tokens(server, 4, logit_bias={64: 100, 65: 50}, bad_words=["aa"]) == [64, 65] * 2

    def test_log_probabilities_of_chosen_tokens(self, server, model):
        options = {"logprob_token_ids": [0, 9], "logprobs": 2, "return_tokens_as_token_ids": True}
        (top,) = choices(server, 1, **options)[0]["logprobs"]["top_logprobs"]
        expected = reference_logprobs(model, PROMPT)[-1, [0, 9]].tolist()
        assert [top["token_id:0"], top["token_id:9"]] == pytest.approx(expected, abs=TOLERANCE)

    @pytest.mark.parametrize(
        "grammar",
        [{"regex": "(yes|no)"}, {"choice": ["yes", "no"]}, {"grammar": 'root ::= "yes" | "no"'}],
    )
    def test_a_grammar(self, server, grammar):
        options = {"structured_outputs": grammar, "temperature": 1, "ignore_eos": False}
        assert choices(server, **options)[0]["text"] in ("yes", "no")

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"allowed_token_ids": [VOCAB_SIZE]}, "allowed_token_ids"),
            ({"allowed_token_ids": [5] * 1025}, "at most 1024"),
            ({"allowed_token_ids": [64], "bad_words": ["a"]}, "leaves no token"),
            ({"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 1}, "leaves no token"),
            ({"stop_token_ids": list(range(128)), "min_tokens": 1}, "at most 128"),
            ({"repetition_penalty": 1e300}, "repetition_penalty"),
            ({"logprob_token_ids": [-1]}, "logprob_token_ids"),
            ({"structured_outputs": {"regex": "("}}, "(?i)regex|grammar"),
            ({"prompt": None, "prompt_embeds": "AAAA"}, "prompt.embeds"),
            ({"session_id": "\ud800"}, "surrogates"),
            ({"vllm_xargs": {"kv_transfer_params": 1}}, "kv_transfer_params"),
        ],
        ids=lambda value: ascii(value)[:40],
    )
    def test_a_bad_option_of_vllms_own_is_refused(self, server, model, options, cause):
        assert_refused(
            server, model, "/v1/completions", completion_body(PROMPT, 4) | options, cause
        )

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"max_tokens": 2**31}, "max_tokens"),
            ({"seed": 2**63}, "seed"),
            ({"logit_bias": {5: 1e300}}, "logit_bias"),
        ],
    )
    def test_the_token_route_is_checked_too(self, server, model, options, cause):
        body = {"token_ids": PROMPT, "sampling_params": options}
        assert_refused(server, model, "/inference/v1/generate", body, cause)
