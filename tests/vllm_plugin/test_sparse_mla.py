"""Sparse-MLA checkpoints through real vLLM on the CPU, in float32, against transformers."""

import pytest
import torch

from testbed.cases import sparse_mla_reference as reference
from testbed.cases.sparse_mla import FAMILIES, VOCAB_SIZE, checkpoint
from testbed.logprobs import random_prompts
from testbed.vllm_engine import ON_GPU, Engine, tensorized

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="see test_sparse_mla_gpu.py")]

BACKEND = "TWINHULL_SPARSE_MLA"
OPERATORS = (
    *("prepare_latent_inputs", "prepare_index_inputs"),
    *("indexer_topk", "sparse_mla_attention"),
)
RAN_ON_REFERENCE = {(operator, "reference") for operator in OPERATORS}
CHUNK = 48


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def engine(family):
    with Engine(checkpoint(family), attention_backend=BACKEND, max_num_batched_tokens=CHUNK) as e:
        yield e


def check(engine, family, prompts, **options):
    answers = engine.generate(prompts, reference.NEW_TOKENS, **options)
    for answer in answers:
        reference.assert_matches(family, answer)
    assert engine.usage() >= RAN_ON_REFERENCE
    return answers


def test_each_prompt_alone_in_chunks(engine, family):
    for prompt in reference.prompts(family):
        check(engine, family, [prompt])


def test_a_batch_that_mixes_prefill_and_decode(engine, family):
    check(engine, family, reference.prompts(family)[::-1] * 2)


def test_a_prefix_hit_finds_both_caches(engine, family):
    engine.reset_prefix_cache()
    prompts = reference.prompts(family)[:1]
    runs = [check(engine, family, prompts, prompt_logprobs=False)[0] for _ in range(2)]
    assert [answer.cached_tokens for answer in runs] == [0, 128]


def _dense_prefill_rows(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return {x.chunked_prefill_workspace_size for x in layers if hasattr(x, "kv_b_proj")}


def test_no_memory_is_kept_for_a_dense_prefill(engine):
    assert engine.call(_dense_prefill_rows) == {0}


def _tensorize(llm, path):
    from vllm.model_executor.model_loader import tensorizer

    tensorizer.serialize_extra_artifacts = lambda *args, **kwargs: None  # it fetches from the hub
    llm.collective_rpc("save_tensorized_model", args=({"tensorizer_uri": str(path)},))


def test_a_tensorized_model_keeps_its_indexer(engine, family, tmp_path):
    pytest.importorskip("tensorizer")
    engine.call(_tensorize, tmp_path / "stored")
    with Engine(checkpoint(family), **tensorized(tmp_path / "stored")) as restored:
        check(restored, family, reference.prompts(family)[1:2])


def test_two_ranks():
    family = "deepseek_v32"  # test_server.py has GLM on two ranks
    options = {"tensor_parallel_size": 2, "max_num_batched_tokens": CHUNK}
    with Engine(checkpoint(family), attention_backend=BACKEND, **options) as engine:
        check(engine, family, reference.prompts(family))
        (hit,) = check(engine, family, reference.prompts(family)[:1], prompt_logprobs=False)
        assert hit.cached_tokens == 128


def test_a_stage_that_begins_at_a_shared_layer_with_small_pages_and_no_flag():
    family, env = "glm_moe_dsa", {"VLLM_PP_LAYER_PARTITION": "1,3"}
    options = {"pipeline_parallel_size": 2, "block_size": 16, "max_num_batched_tokens": CHUNK}
    with Engine(checkpoint(family), env=env, **options) as engine:
        check(engine, family, reference.prompts(family))
        assert engine.log().count(f"using --attention-backend {BACKEND}, because") == 1


def cache_rows(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    caches = (layer.kv_cache for layer in layers.values() if hasattr(layer, "kv_cache"))
    return {(cache.dtype, *cache.shape[1:]) for cache in caches}


def test_the_fp8_cache():
    """The last prompt is one chunk that is long enough to have its rows decoded first."""
    family, options = "glm_moe_dsa", {"kv_cache_dtype": "fp8", "max_model_len": 2048}
    with Engine(checkpoint(family), attention_backend=BACKEND, **options) as engine:
        answers = engine.generate([*reference.prompts(family), *random_prompts([1030], VOCAB_SIZE)])
        assert ("read_mla_cache", "reference") in engine.usage()
        assert engine.call(cache_rows) == {(torch.uint8, 64, 656), (torch.uint8, 64, 132)}
    reference.assert_close(family, answers, dtype=torch.float32, fp8_cache=True)
