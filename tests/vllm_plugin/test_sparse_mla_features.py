"""Adapters, offloading and a shared prefill, in one engine of real vLLM."""

import pytest

from shared_ops.models.sparse import layer
from testbed.cases import sparse_mla_adapters as adapters
from testbed.cases import sparse_mla_reference as reference
from testbed.cases.sparse_mla import checkpoint
from testbed.logprobs import logprob_errors, reference_logprobs
from testbed.vllm_engine import ON_GPU, Engine, EngineError
from tests.vllm_plugin.test_sparse_mla import BACKEND, CHUNK, check
from tests.vllm_plugin.test_sparse_mla_gpu import assert_ran_in_graphs

pytestmark = pytest.mark.slow

FAMILY = "glm_moe_dsa"
OUTSIDE_THE_INDEXER = adapters.ATTENTION + adapters.DENSE_MLP


def spoil_caches(llm):
    llm.apply_model(_spoil)


def _spoil(model):
    for module in model.modules():
        if hasattr(module, "kv_cache"):
            module.kv_cache.fill_(1)


def _rows_scored(model):
    """By this rank's indexers, since the call before."""
    rows, topk = getattr(model, "rows_scored", None), layer.indexer_topk
    if rows is None:
        rows = model.rows_scored = []
        layer.indexer_topk = lambda q, *args, **how: rows.append(len(q)) or topk(q, *args, **how)
    return [rows.pop(0) for _ in range(len(rows))]


def _rows_scored_by_each_rank(llm):
    return llm.apply_model(_rows_scored)


def answer_from_the_host(engine):
    """The longest prompt's, after its pages have left the device."""
    first, other = reference.prompts(FAMILY)[:2]
    for prompt in (first, other):  # a step stores the pages of the step before
        engine.generate([prompt], prompt_logprobs=False)
    engine.reset_prefix_cache()
    engine.call(spoil_caches)
    before = engine.counter("vllm:external_prefix_cache_hits")
    (answer,) = engine.generate([first], prompt_logprobs=False)
    assert engine.counter("vllm:external_prefix_cache_hits") - before == 128
    return answer


@pytest.mark.skipif(ON_GPU, reason="it needs float32, and two devices")
class TestOnTwoRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls):
        from testbed.vllm_offloading import TRANSFER_CONFIG

        targets = [name.rpartition(".")[2] for name in adapters.INDEXER + OUTSIDE_THE_INDEXER]
        options = {
            "tensor_parallel_size": 2,
            "max_num_batched_tokens": CHUNK,
            "attention_config": {"sparse_mla_shard_q_min_tokens": 16},
            "kv_transfer_config": TRANSFER_CONFIG,
            "enable_lora": True,
            "max_loras": 2,
            "lora_target_modules": targets,
        }
        env = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
        with Engine(checkpoint(FAMILY), attention_backend=BACKEND, env=env, **options) as engine:
            yield engine

    def test_each_rank_scores_half_of_a_long_prefill(self, engine):
        engine.call(_rows_scored_by_each_rank)
        check(engine, FAMILY, reference.prompts(FAMILY)[:1])
        # Too few keys, two shared chunks, too few tokens, then decode; in each of two indexers.
        steps = [CHUNK, CHUNK // 2, CHUNK // 2, 6] + [1] * (reference.NEW_TOKENS - 1)
        expected = [rows for rows in steps for _ in range(2)]
        assert engine.call(_rows_scored_by_each_rank) == [expected] * 2

    def test_a_prefix_comes_back_from_the_host_with_its_index_keys(self, engine):
        reference.assert_matches(FAMILY, answer_from_the_host(engine))

    def test_two_adapters_and_the_base_model_in_one_batch(self, engine):
        both = [
            adapters.adapter(checkpoint(FAMILY), targets)
            for targets in (adapters.INDEXER, OUTSIDE_THE_INDEXER)
        ]
        prompts = [*(adapter.prompt for adapter in both), reference.prompts(FAMILY)[1]]
        *adapted, plain = engine.generate_with([*(a.folder for a in both), None], prompts)
        for adapter, answer in zip(both, adapted, strict=True):
            adapter.assert_applied(answer)
        reference.assert_matches(FAMILY, plain)


@pytest.mark.any_device
def test_an_adapter_on_an_indexer_that_takes_none_is_refused():
    options = {"enable_lora": True, "lora_target_modules": ["o_proj", "wq_b"]}
    adapter = adapters.adapter(checkpoint(FAMILY), adapters.INDEXER)
    with (
        Engine(checkpoint(FAMILY), attention_backend=BACKEND, **options) as engine,
        pytest.raises(EngineError, match=r"but received .*indexer\.wk \(not a LoRA layer\)"),
    ):
        engine.add_adapter(adapter.folder)


@pytest.mark.gpu
def test_offloading_and_an_adapter_in_cuda_graphs():
    adapter = adapters.adapter(checkpoint(FAMILY), adapters.INDEXER + OUTSIDE_THE_INDEXER)
    options = {"attention_backend": BACKEND, "kv_offloading_size": 0.25, "enable_lora": True}
    with Engine(checkpoint(FAMILY), **options) as engine:
        restored = answer_from_the_host(engine)
        (adapted,) = engine.generate_with([adapter.folder], [adapter.prompt], 64)
        assert_ran_in_graphs(engine)
    reference.assert_close(FAMILY, [restored])
    merged, base = (
        logprob_errors(adapted, reference_logprobs(model, adapted.sequence)).mean()
        for model in (adapter.merged, adapter.base)
    )
    assert merged < base / 2
