"""Jet-Nemotron through real vLLM, against what the authors' code computed."""

import pytest
import torch

from shared_ops.hybrid import JetNemotronConfig, request_memory
from testbed.cases import jet_nemotron as jet
from testbed.cases.jet_formulas import model_logprobs
from testbed.logprobs import assert_matches
from testbed.vllm_engine import ON_GPU, Engine, EngineError

pytestmark = pytest.mark.slow
on_cpu_only = pytest.mark.skipif(ON_GPU, reason="it needs two devices, or float32 tolerances")
CONFIG = JetNemotronConfig(**jet.config_dict())
LONGEST = jet.PROMPTS[-1]
assert_right = jet.assert_reproduces_in_bf16 if ON_GPU else jet.assert_reproduces


def check(engine, prompts=jet.PROMPTS, **options):
    answers = engine.generate(prompts, max_tokens=jet.NEW_TOKENS, **options)
    print("error:", assert_right(answers))
    assert ("jet_core", "triton" if ON_GPU else "reference") in engine.usage()
    return answers


def check_a_long_answer(engine, prompt):
    """Most of its steps skip the scheduler's bookkeeping, which must lose no block."""
    [answer] = engine.generate([prompt], max_tokens=260, prompt_logprobs=False)
    if ON_GPU:
        jet.assert_reproduces_in_bf16([answer])
    else:
        assert_matches(answer, model_logprobs(jet.TINY, answer.sequence))
    return answer


def _pools(model):
    return [pool for layer in model.modules() if hasattr(layer, "mixer") for pool in layer.kv_cache]


def _poison_states(llm):
    llm.apply_model(lambda model: [pool[1:].fill_(torch.nan) for pool in _pools(model)])


def _state_bytes_of(model):
    return sum(pool[0].nbytes for pool in _pools(model))


def _state_bytes(llm):
    return llm.apply_model(_state_bytes_of)


def _blocks_in_use_while_decoding(llm, prompt):
    from vllm import SamplingParams

    engine = llm.llm_engine
    scheduler = engine.engine_core.engine_core.scheduler
    engine.add_request("held", {"prompt_token_ids": prompt}, SamplingParams(ignore_eos=True))
    [request] = scheduler.requests.values()
    while request.num_output_tokens < 4:
        engine.step()
    held = {
        group.layer_names[0]: sum(block != 0 for block in blocks) * group.block_size
        for group, blocks in zip(
            scheduler.kv_cache_config.kv_cache_groups,
            scheduler.kv_cache_manager.get_block_ids(request.request_id),
            strict=True,
        )
    }
    while engine.has_unfinished_requests():
        engine.step()
    return held


class TestWithDefaults:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        """The released configs name remote code, which must not be needed."""
        folder = tmp_path_factory.mktemp("jet")
        jet.write_variant(folder, jet.tiny_tensors(), auto_map=jet.config_dict("2B")["auto_map"])
        with Engine(folder, max_num_seqs=8, prefix_cache_retention_interval=128) as engine:
            yield engine

    def test_alone(self, engine):
        for prompt in jet.PROMPTS:
            check(engine, [prompt])

    def test_batched(self, engine):
        check(engine)

    def test_after_a_prefix_hit(self, engine):
        engine.reset_prefix_cache()
        check(engine, [LONGEST], prompt_logprobs=False)
        answers = check(engine, [LONGEST, *jet.PROMPTS], prompt_logprobs=False)
        assert answers[0].cached_tokens >= 200
        assert answers[-1].cached_tokens >= 200

    def test_a_long_answer_is_reused_as_a_prefix(self, engine):
        first = check_a_long_answer(engine, jet.PROMPTS[3])
        assert check_a_long_answer(engine, first.sequence).cached_tokens == 256

    def test_in_slots_that_hold_nan(self, engine):
        engine.reset_prefix_cache()
        engine.call(_poison_states)
        check(engine)

    def test_the_state_is_as_large_as_the_sizing_says(self, engine):
        dtype = torch.bfloat16 if ON_GPU else torch.float32
        assert engine.call(_state_bytes) == [request_memory(CONFIG, 0, dtype=dtype).state_bytes]

    def test_a_window_layer_keeps_only_its_window(self, engine):
        tokens_held = engine.call(_blocks_in_use_while_decoding, LONGEST * 3)
        assert tokens_held["model.layers.1.self_attn.attn"] > 900
        assert tokens_held["model.layers.3.self_attn.attn"] < 300


def test_in_chunks_of_7_through_two_reused_slots():
    options = {"max_num_batched_tokens": 7, "max_num_seqs": 2, "enable_prefix_caching": False}
    with Engine(jet.TINY, **options) as engine:
        check(engine)
        check_a_long_answer(engine, jet.PROMPTS[2])


def test_in_chunks_of_64_under_preemption():
    options = {"max_num_batched_tokens": 64, "max_model_len": 384, "block_size": 128}
    with Engine(jet.TINY, num_gpu_blocks_override=22, max_num_seqs=8, **options) as engine:
        check(engine)
        # The first request outgrows its blocks while decoding, and evicts the latest arrivals.
        for prompts in (jet.PROMPTS[:5], jet.PROMPTS[::-1]):
            before = engine.counter("vllm:num_preemptions")
            answers = engine.generate([LONGEST[-120:], *prompts], max_tokens=jet.NEW_TOKENS)
            assert_right(answers[1:])
            assert engine.counter("vllm:num_preemptions") > before


@on_cpu_only
def test_on_two_tensor_parallel_ranks():
    with Engine(jet.TINY, tensor_parallel_size=2) as engine:
        check(engine)


@on_cpu_only
def test_on_two_pipeline_stages():
    """As with the 2B on two stages, the first stage has no attention layer."""
    env = {"VLLM_PP_LAYER_PARTITION": "1,3", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    with Engine(jet.TINY, pipeline_parallel_size=2, env=env) as engine:
        check(engine)
        assert check(engine, [LONGEST], prompt_logprobs=False)[0].cached_tokens > 0
        # sglang#33666: each stage was charged for every layer.
        stages = (
            request_memory(CONFIG, 0, pp_size=2, pp_rank=i, dtype=torch.float32) for i in (0, 1)
        )
        assert engine.call(_state_bytes) == [stage.state_bytes for stage in stages]


@on_cpu_only
def test_an_untied_head(tmp_path):
    folder = jet.write_untied(tmp_path)
    with Engine(folder) as engine:
        [answer] = engine.generate([jet.PROMPTS[3]])
    assert_matches(answer, model_logprobs(folder, answer.sequence))


def test_a_missing_tensor_is_named(tmp_path):
    tensors = jet.tiny_tensors()
    del tensors["model.layers.2.self_attn.k_proj.weight"]
    with pytest.raises(EngineError, match=r"lacks model\.layers\.2\.self_attn\.k_proj\.weight"):
        Engine(jet.write_variant(tmp_path, tensors)).__enter__()


def test_quantization_is_refused_by_name():
    with pytest.raises(EngineError, match=r"does not support .*quantized weights"):
        Engine(jet.TINY, quantization="fp8").__enter__()
