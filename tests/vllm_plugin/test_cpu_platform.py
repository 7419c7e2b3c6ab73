"""A dense chat model with real weights, on the platform that stands in for a device."""

import pytest

from tests.cases import smollm
from tests.support.logprobs import assert_matches, reference_logprobs
from tests.vllm_plugin.harness import ON_GPU, Engine

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="vLLM has its own device")]


@pytest.fixture(scope="module")
def engine():
    with Engine(smollm.checkpoint(), max_num_batched_tokens=32) as engine:
        yield engine


def test_chat_answers_match_transformers(engine):
    prompts = [smollm.chat_prompt(), smollm.chat_prompt("Name three colours.")]
    answers = engine.generate(prompts, detokenize=True)
    assert smollm.EXPECTED_WORD in answers[0].text
    for answer in answers:
        assert_matches(answer, reference_logprobs(smollm.reference_model(), answer.sequence))
