"""The tiny DeepSeek V4 through real vLLM on the CPU, in float32, against transformers."""

from copy import deepcopy

import pytest
import torch

from testbed import logprobs
from testbed.cases import deepseek_v4_reference as reference
from testbed.cases.deepseek_v4 import CONFIG, checkpoint
from testbed.cases.deepseek_v4_weights import random_tensors
from testbed.cases.sparse_mla import folder_of
from testbed.vllm_engine import ON_GPU, Engine, EngineError
from tests.vllm_plugin.test_sparse_mla_checkpoints import reload

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="see test_v4_gpu.py")]

BACKEND = "TWINHULL_SPARSE_MLA"
OPERATORS = (
    *("apply_rope", "gated_pool", "indexer_topk", "mhc_post", "mhc_pre"),
    *("sparse_mla_attention", "write_index_cache", "write_mla_cache"),
)
CHUNK = 51  # so that chunks end inside groups of 4 and of 128


@pytest.fixture(scope="module")
def engine():
    """With no flag, and with room for one long request but not for six."""
    options = {"max_num_batched_tokens": CHUNK, "max_model_len": 300}
    options |= {"num_gpu_blocks_override": 80, "scheduler_reserve_full_isl": False}
    with Engine(checkpoint(), **options) as engine:
        yield engine


def check(engine, prompts, new_tokens=reference.NEW_TOKENS, **options):
    answers = engine.generate(prompts, new_tokens, **options)
    for answer in answers:
        reference.assert_matches(answer)
    assert engine.usage() >= {(operator, "reference") for operator in OPERATORS}
    return answers


def check_cold_and_cached(engine):
    engine.reset_prefix_cache()
    (cold,) = check(engine, reference.prompts()[:1])
    (cached,) = check(engine, reference.prompts()[:1], prompt_logprobs=False)
    assert (len(cold.sequence), cold.cached_tokens, cached.cached_tokens) == (300, 0, 256)


@pytest.fixture(scope="module")
def longest(engine):
    return check(engine, reference.prompts()[:1])[0]


def test_it_is_chosen_by_itself(engine):
    assert engine.log().count(f"using --attention-backend {BACKEND}, because") == 1


def test_prompts_that_end_around_a_group_the_window_and_a_page(engine):
    check(engine, reference.prefixes(), 1, prompt_logprobs=False)


def test_a_prefix_hit_finds_the_window_the_entries_and_the_states(engine):
    check_cold_and_cached(engine)


def test_a_batch_that_mixes_prefill_and_decode_and_is_preempted(engine):
    engine.reset_prefix_cache()
    before = engine.counter("vllm:num_preemptions")
    check(engine, reference.prompts()[1:] * 3)
    assert engine.counter("vllm:num_preemptions") > before


def without(part):
    if part in ("sinks", "position_bias"):
        model = reference.with_engine_rounding(reference.load(checkpoint()))
        for name, parameter in model.named_parameters():
            if name.endswith(part):
                parameter.data.fill_(-torch.inf if part == "sinks" else 0)
        return model
    ropes = deepcopy(reference.model().config.rope_parameters)
    ropes["compress"]["factor"] = 1
    changes = {
        "yarn": {"rope_parameters": ropes},
        "clamp": {"swiglu_limit": 1e9},
        "window": {"sliding_window": 129},
        "top-k": {"index_topk": reference.EVERY_KEY},
    }
    return reference.with_engine_rounding(reference.load(checkpoint(), **changes[part]))


@pytest.mark.parametrize("part", ["sinks", "yarn", "position_bias", "clamp", "window", "top-k"])
def test_a_model_that_gets_one_part_wrong_is_far_outside_the_tolerance(longest, part):
    wrong = logprobs.reference_logprobs(without(part), longest.sequence)
    error = float(logprobs.logprob_errors(longest, wrong).max())
    print(f"{part}: {error:.2f}")
    assert error > 0.05


def test_a_reload_must_be_whole_and_leaves_the_model_as_it_was(engine):
    """The last test of this engine, which a failed reload leaves without weights."""
    engine.call(reload, checkpoint())
    engine.reset_prefix_cache()
    check(engine, [reference.prompts()[0][:130]], 1)
    tensors = random_tensors(CONFIG)
    del tensors["layers.2.attn.compressor.ape"]
    with pytest.raises(EngineError, match=r"lacks layers\.2\.attn\.compressor\.ape"):
        engine.call(reload, folder_of(CONFIG, tensors))


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_two_ranks_with_a_whole_prompt(kind):
    """The second pipeline stage begins with a hash-routed layer."""
    with Engine(checkpoint(), attention_backend=BACKEND, **{f"{kind}_parallel_size": 2}) as engine:
        # The second request hits blocks that the first computes in the same step, as with `n=2`.
        twins = check(engine, reference.prompts()[:1] * 2, prompt_logprobs=False)
        assert [answer.cached_tokens for answer in twins] == [0, 256]
        check_cold_and_cached(engine)


@pytest.mark.exhaustive
def test_expert_parallelism():
    with Engine(checkpoint(), tensor_parallel_size=2, enable_expert_parallel=True) as engine:
        check(engine, reference.prompts()[-1:])


def cache_pages(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    caches = (layer.kv_cache for layer in layers.values() if hasattr(layer, "kv_cache"))
    return {tuple(cache.shape[1:]) for cache in caches if cache.dtype == torch.uint8}


def test_the_fp8_cache():
    options = {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 3 * CHUNK}
    with Engine(checkpoint(), attention_backend=BACKEND, **options) as engine:
        answers = engine.generate(reference.prompts()[:1])
        assert engine.call(cache_pages) == {(64, 584), (2, 584), (64, 132)}
    reference.assert_close(answers, dtype=torch.float32, fp8_cache=True)
