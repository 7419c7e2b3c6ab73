"""A dense chat model with real weights, on the platform that stands in for a device."""

import pytest

from testbed.cases import smollm, sparse_mla
from testbed.logprobs import assert_matches, reference_logprobs
from testbed.vllm_engine import ON_GPU, Engine, engine_config

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="vLLM has its own device")]


@pytest.fixture(scope="module")
def engine():
    with Engine(smollm.checkpoint(), max_num_batched_tokens=32, block_size=16) as engine:
        yield engine


def test_chat_answers_match_transformers(engine):
    prompts = [smollm.chat_prompt(), smollm.chat_prompt("Name three colours.")]
    answers = engine.generate(prompts, detokenize=True)
    assert smollm.EXPECTED_WORD in answers[0].text
    for answer in answers:
        assert_matches(answer, reference_logprobs(smollm.reference_model(), answer.sequence))
    assert ("dense_attention", "reference") in engine.usage()


def test_a_prefix_hit(engine):
    prompt = smollm.chat_prompt()
    _, again = (engine.generate([prompt], 2, prompt_logprobs=False)[0] for _ in range(2))
    assert again.cached_tokens > 0
    assert_matches(again, reference_logprobs(smollm.reference_model(), again.sequence))


def continuation(engine, max_tokens, batch=1, **sampling):
    prompts = [smollm.chat_prompt()] * batch
    return engine.generate(prompts, max_tokens, prompt_logprobs=False, **sampling)[-1].tokens


def test_a_seed_fixes_the_sample_whatever_the_batch(engine):
    first, batched, other = (
        continuation(engine, 4, batch, temperature=2, seed=seed)
        for batch, seed in ((1, 1), (2, 1), (1, 2))
    )
    assert first == batched != other


def test_logit_bias_allowed_tokens_and_penalties(engine):
    assert continuation(engine, 2, logit_bias={1234: 100}) == [1234, 1234]
    allowed = [500, 600, 700]
    tokens = continuation(engine, 3, allowed_token_ids=allowed, repetition_penalty=1.1)
    assert set(tokens) <= set(allowed)
    (best,) = continuation(engine, 1)
    assert continuation(engine, 1, logit_bias={best: -100}) != [best]


def test_min_tokens_holds_back_a_stop_token(engine):
    stopping = {"stop_token_ids": [1234], "logit_bias": {1234: 100}}
    tokens = continuation(engine, 6, min_tokens=2, **stopping)
    assert tokens.index(1234) == len(tokens) - 1 == 2


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kv_offloading_size": 1}, "--kv-offloading-size"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=f"CPU platform does not support {named}"):
        engine_config(smollm.checkpoint(), **options)


def test_adapters_on_experts_are_refused():
    with pytest.raises(ValueError, match="CPU platform does not support --enable-lora on experts"):
        engine_config(sparse_mla.checkpoint("deepseek_v32"), enable_lora=True)


def test_quantized_weights_are_refused():
    with pytest.raises(ValueError, match="CPU platform does not support fp8 quantized weights"):
        engine_config(sparse_mla.checkpoint("deepseek_v32", block_fp8=True))
