"""GLM-5.3-Flash through real vLLM on the CPU, in float32, against transformers."""

import pytest
import torch

from testbed.cases import glm53_reference as reference
from testbed.cases.glm53 import checkpoint
from testbed.logprobs import Answer
from testbed.pictures import as_png
from testbed.vllm_engine import ON_GPU, Engine, engine_config, serve

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="see test_glm53_gpu.py")]

BACKEND = "TWINHULL_SPARSE_MLA"
RAN_ON_REFERENCE = {(operator, "reference") for operator in reference.OPERATORS}
CHUNK = 47  # successive chunks end at each place in a pool
BLOCK = 256
# vLLM takes pictures for this model only through its Rust frontend.
OPTIONS = {"language_model_only": True, "max_num_batched_tokens": CHUNK}


@pytest.fixture(scope="module")
def engine():
    """No flag names the backend, and the cache holds few requests."""
    with Engine(checkpoint(), num_gpu_blocks_override=16, **OPTIONS) as started:
        yield started


def check(engine, prompts, new_tokens=reference.NEW_TOKENS, **options):
    answers = engine.generate(prompts, new_tokens, **options)
    for answer in answers:
        reference.assert_matches(answer)
    assert engine.usage() >= RAN_ON_REFERENCE
    return answers


def test_prompts_alone_in_chunks(engine):
    for prompt in reference.prompts()[::2]:
        check(engine, [prompt])
    assert engine.log().count(f"using --attention-backend {BACKEND}, because") == 1


def test_a_batch_that_mixes_prefill_and_decode(engine):
    check(engine, reference.prompts()[::-1])


def test_a_prefix_hit_finds_rows_pooled_keys_and_states(engine):
    engine.reset_prefix_cache()
    runs = [check(engine, reference.prompts()[:1], prompt_logprobs=False)[0] for _ in range(2)]
    assert [answer.cached_tokens for answer in runs] == [0, BLOCK]


def test_preempted_requests_resume(engine):
    engine.reset_prefix_cache()
    before = engine.counter("vllm:num_preemptions")
    _, needs_another_block, *short = reference.prompts()
    check(engine, [needs_another_block, *short * 2])
    assert engine.counter("vllm:num_preemptions") > before


@pytest.mark.parametrize("ranks", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks(ranks):
    with Engine(checkpoint(), attention_backend=BACKEND, **OPTIONS | {ranks: 2}) as engine:
        check(engine, reference.prompts()[::2])
        (hit,) = check(engine, reference.prompts()[:1], prompt_logprobs=False)
        assert hit.cached_tokens == BLOCK


def test_a_server_that_sees_a_picture():
    flags = ("--tokenizer-mode", "hf")  # the checkpoint's chat template, not GLM's built-in one
    with serve(checkpoint(), *flags, env={"VLLM_USE_RUST_FRONTEND": "1"}) as server:
        reference.assert_matches_with_picture(ask_about_the_picture(server))
        assert server.usage() >= RAN_ON_REFERENCE


def ask_about_the_picture(server):
    url = f"data:image/png;base64,{as_png(reference.picture())}"
    content = [
        {"type": "text", "text": reference.WORDS},
        {"type": "image_url", "image_url": {"url": url}},
    ]
    reply = server.post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": content}],
        max_tokens=6,
        temperature=0,
        ignore_eos=True,
        logprobs=True,
        return_token_ids=True,
    )
    choice = reply["choices"][0]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return Answer(reply["prompt_token_ids"], choice["token_ids"], logprobs)


def cache_pages(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    caches = (getattr(layer, "kv_cache", None) for layer in layers.values())
    return {(cache.dtype, *cache.shape[1:]) for cache in caches if torch.is_tensor(cache)}


def test_bfloat16_with_the_fp8_cache():
    with Engine(checkpoint(), dtype="bfloat16", kv_cache_dtype="fp8", **OPTIONS) as engine:
        answers = engine.generate(reference.prompts()[:2])
        pages = engine.call(cache_pages)
    rows, keys = (torch.uint8, BLOCK, 528), (torch.uint8, BLOCK // 4, 132)
    assert pages == {rows, keys, (torch.bfloat16, 2, 4, 128)}
    reference.assert_close(answers, fp8_cache=True)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 1}}, "--speculative"),
        ({"enable_lora": True}, "--enable-lora with GLM-5.3-Flash"),
        ({"kv_offloading_size": 1}, "--kv-offloading-size with GLM-5.3-Flash"),
        ({"prefix_match_unit": 2}, "--prefix-match-unit"),
        ({"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager"),
        ({"pipeline_parallel_size": 3}, "each stage needs a linear and a sparse layer"),
        ({"hf_overrides": {"text_config": {"index_kpool": 8}}}, "index_kpool=8"),
    ],
)
def test_what_is_not_served_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=named):
        engine_config(checkpoint(), **OPTIONS | options)
