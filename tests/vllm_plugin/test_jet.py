"""Jet-Nemotron through real vLLM, against what the authors' code computed."""

import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from vllm.config import KVTransferConfig

from shared_ops import JetNemotronConfig
from shared_ops.hybrid import request_memory
from testbed.cases import jet_nemotron as jet
from testbed.cases.jet_formulas import model_logprobs
from testbed.cases.jet_stored import write_sharded_state, write_tensorized
from testbed.logprobs import assert_matches
from testbed.vllm_engine import ON_GPU, Engine, EngineError, engine_config, tensorized

pytestmark = pytest.mark.slow
on_cpu_only = pytest.mark.skipif(ON_GPU, reason="it needs two devices, or float32 tolerances")
# Unlike FlashAttention, it needs no library that an installation may lack.
ATTENTION = {"attention_backend": "TRITON_ATTN"} if ON_GPU else {}
CONFIG = JetNemotronConfig(**jet.config_dict())
LONGEST = jet.PROMPTS[-1]
assert_right = jet.assert_reproduces_in_bf16 if ON_GPU else jet.assert_reproduces


def check(engine, prompts=jet.PROMPTS, backend="triton" if ON_GPU else "reference", **options):
    answers = engine.generate(prompts, max_tokens=jet.NEW_TOKENS, **options)
    print("error:", assert_right(answers))
    assert ("jet_core", backend) in engine.usage()
    return answers


def check_a_long_answer(engine, prompt):
    """Most of its steps skip the scheduler's bookkeeping, which must lose no block."""
    [answer] = engine.generate([prompt], max_tokens=260, prompt_logprobs=False)
    if ON_GPU:
        jet.assert_reproduces_in_bf16([answer])
    else:
        assert_matches(answer, model_logprobs(jet.TINY, answer.sequence))
    return answer


def _decode_lone_tokens_apart(llm, wanted):
    """As on a GPU, where that is faster."""
    llm.apply_model(lambda model: setattr(model, "has_plain_layers", wanted))


def _pools(model):
    return [pool for layer in model.modules() if hasattr(layer, "mix") for pool in layer.kv_cache]


def poison_states(llm):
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


def _count_allocations(llm):
    """Returns how often the scheduler has asked the cache groups for room since the last call."""
    coordinator = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.coordinator
    earlier = coordinator.get_num_blocks_to_allocate
    coordinator.get_num_blocks_to_allocate = Mock(wraps=earlier)
    return getattr(earlier, "call_count", 0)


def _wipe_weights(llm):
    """As sleep at level 2 leaves them."""
    llm.apply_model(lambda model: [weight.data.fill_(torch.nan) for weight in model.parameters()])


def _reload(llm, folder=None, names=()):
    """The whole checkpoint that the engine started on, or these tensors of another."""
    tensors = load_file(folder / "model.safetensors") if folder else {}
    options = {"weights_iterator": [(name, tensors[name]) for name in names]} if folder else {}
    llm.collective_rpc("reload_weights", kwargs=options)
    llm.reset_prefix_cache()


def _change_the_schedulers_signature():
    from vllm.v1.core.sched.scheduler import Scheduler

    initialize = Scheduler.__init__
    Scheduler.__init__ = lambda self, *args, **kwargs: initialize(self, *args, **kwargs)


@pytest.mark.any_device
class TestWithDefaults:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        """The released configs name remote code, which must not be needed."""
        folder = tmp_path_factory.mktemp("jet")
        jet.write_variant(folder, jet.tiny_tensors(), auto_map=jet.config_dict("2B")["auto_map"])
        options = {"max_num_seqs": 8, "prefix_cache_retention_interval": 128}
        with Engine(folder, **options, **ATTENTION) as engine:
            yield engine

    def test_alone(self, engine):
        engine.call(_decode_lone_tokens_apart, True)
        for prompt in jet.PROMPTS:
            check(engine, [prompt])
        assert "project_token" in dict(engine.usage())
        engine.call(_decode_lone_tokens_apart, ON_GPU)

    def test_batched(self, engine):
        check(engine)

    def test_after_a_prefix_hit(self, engine):
        engine.reset_prefix_cache()
        check(engine, [LONGEST], prompt_logprobs=False)
        answers = check(engine, [LONGEST, *jet.PROMPTS], prompt_logprobs=False)
        assert answers[0].cached_tokens >= 200
        assert answers[-1].cached_tokens >= 200

    def test_a_long_answer_skips_bookkeeping_and_is_reused_as_a_prefix(self, engine):
        engine.call(_count_allocations)
        first = check_a_long_answer(engine, jet.PROMPTS[3])
        assert 0 < engine.call(_count_allocations) < len(first.tokens) / 2, "no step was skipped"
        assert check_a_long_answer(engine, first.sequence).cached_tokens == 256

    def test_in_slots_that_hold_nan(self, engine):
        engine.reset_prefix_cache()
        engine.call(poison_states)
        check(engine)

    def test_the_state_is_as_large_as_the_sizing_says(self, engine):
        dtype = torch.bfloat16 if ON_GPU else torch.float32
        assert engine.call(_state_bytes) == [request_memory(CONFIG, 0, dtype=dtype).state_bytes]

    def test_a_window_layer_keeps_only_its_window(self, engine):
        tokens_held = engine.call(_blocks_in_use_while_decoding, LONGEST * 3)
        assert tokens_held["model.layers.1.self_attn.attn"] > 900
        assert tokens_held["model.layers.3.self_attn.attn"] < 300

    def test_an_update_of_part_of_a_layer_leaves_the_rest(self, engine, tmp_path):
        names = [
            *(f"model.layers.0.self_attn.{name}" for name in ("k_proj.weight", "A_log")),
            *(f"model.layers.1.{name}_proj.weight" for name in ("self_attn.v", "mlp.up")),
        ]
        tensors = jet.tiny_tensors()
        jet.write_variant(tmp_path, tensors | {name: tensors[name].flip(0) for name in names})
        engine.call(_reload, tmp_path, names)
        answers = engine.generate(jet.PROMPTS[3:5])
        engine.call(_reload, jet.TINY, names)
        (jet.assert_reproduces_in_bf16 if ON_GPU else jet.assert_follows_the_formulas)(
            answers, tmp_path
        )

    def test_reloading_restores_every_weight(self, engine):
        engine.call(_wipe_weights)
        engine.call(_reload)
        check(engine, jet.PROMPTS[3:5])


@pytest.mark.any_device
def test_in_chunks_of_7_through_two_reused_slots_on_the_reference():
    options = {"max_num_batched_tokens": 7, "max_num_seqs": 2, "enable_prefix_caching": False}
    with Engine(jet.TINY, env={"TWINHULL_BACKEND": "reference"}, **options, **ATTENTION) as engine:
        check(engine, backend="reference")
        check_a_long_answer(engine, jet.PROMPTS[2])


@pytest.mark.any_device
def test_in_chunks_of_64_under_preemption_with_weights_on_the_host():
    options = {"max_num_batched_tokens": 64, "max_model_len": 384, "block_size": 128} | ATTENTION
    if ON_GPU:
        options["cpu_offload_gb"] = 1
    with Engine(jet.TINY, num_gpu_blocks_override=22, max_num_seqs=8, **options) as engine:
        check(engine)
        # The first request outgrows its blocks while decoding, and evicts the latest arrivals.
        for prompts in (jet.PROMPTS[:5], jet.PROMPTS[::-1]):
            before = engine.counter("vllm:num_preemptions")
            answers = engine.generate([LONGEST[-120:], *prompts], max_tokens=jet.NEW_TOKENS)
            assert_right(answers[1:])
            assert engine.counter("vllm:num_preemptions") > before


@on_cpu_only
def test_unusual_fields_and_an_untied_head_on_two_tensor_parallel_ranks(tmp_path):
    folder = jet.write_unusual(tmp_path, "linear", tie_word_embeddings=False)
    with Engine(folder, tensor_parallel_size=2) as engine:
        jet.assert_follows_the_formulas(engine.generate(jet.PROMPTS), folder)
        assert ("jet_core", "reference") in engine.usage()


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
@pytest.mark.parametrize(
    ("file", "rope"), [("model.safetensors", "yarn"), ("pytorch_model.bin", "llama3")]
)
def test_unusual_fields_and_a_tied_head_that_differs_on_an_unknown_scheduler(tmp_path, file, rope):
    """vLLM looks for a head in safetensors only."""
    folder = jet.write_unusual(tmp_path / "reference", rope, tie_word_embeddings=True)
    served = shutil.copytree(folder, tmp_path / "served")
    if file.endswith(".bin"):
        torch.save(load_file(folder / "model.safetensors"), served / file)
        (served / "model.safetensors").unlink()
    with Engine(served, setup=_change_the_schedulers_signature) as engine:
        jet.assert_follows_the_formulas(engine.generate(jet.PROMPTS), folder)
        assert ("jet_core", "reference") in engine.usage()
        assert "decodes large batches more slowly" in engine.log()


@on_cpu_only
def test_dummy_weights_take_a_checkpoint_in_pieces():
    names = list(jet.tiny_tensors())
    with Engine(jet.TINY, load_format="dummy") as engine:
        for piece in (names[::2], names[1::2]):
            engine.call(_reload, jet.TINY, piece)
        check(engine, jet.PROMPTS[3:5])


@on_cpu_only
def test_the_first_releases_sharded_state_loads(tmp_path):
    with Engine(write_sharded_state(tmp_path, "vllm"), load_format="sharded_state") as engine:
        check(engine, jet.PROMPTS[3:5])


@on_cpu_only
def test_the_first_releases_tensorized_model_loads(tmp_path):
    pytest.importorskip("tensorizer")
    with Engine(jet.TINY, **tensorized(write_tensorized(tmp_path / "stored"))) as engine:
        check(engine, jet.PROMPTS[3:5])


def test_a_missing_tensor_is_named(tmp_path):
    tensors = jet.tiny_tensors()
    del tensors["model.layers.2.self_attn.k_proj.weight"]
    with pytest.raises(EngineError, match=r"lacks model\.layers\.2\.self_attn\.k_proj\.weight"):
        Engine(jet.write_variant(tmp_path, tensors)).__enter__()


def connected_by(name):
    return {"kv_transfer_config": KVTransferConfig(kv_connector=name, kv_role="kv_both")}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"hf_overrides": {"sliding_window": 4}}, "sliding_window"),
        ({"hf_overrides": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"hf_overrides": {"rope_theta": 5.0}}, "rope_theta"),
        ({"hf_overrides": {"layer_types": ["attn"] * 4}}, "layer_types without a jet layer"),
        ({"offload_group_size": 2}, "--offload-group-size"),
        ({"prefix_match_unit": 16}, "--prefix-match-unit"),
        ({"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager"),
        (connected_by("NixlConnector"), "--kv-transfer-config with NixlConnector"),
        (connected_by("ExampleConnector"), "--kv-transfer-config with ExampleConnector"),
        ({"enable_lora": True, "fully_sharded_loras": True}, "--fully-sharded-loras"),
        ({"enable_lora": True, "quantization": "fp8_per_tensor"}, "--enable-lora with --quant"),
        ({"quantization": "fp8_per_block"}, "--quantization fp8_per_block"),
    ],
)
def test_a_refusal_names_its_cause(options, named, monkeypatch):
    from vllm.platforms import current_platform

    # The CPU platform would refuse quantization first.
    monkeypatch.setattr(type(current_platform), "verify_quantization", lambda *args: None)
    with pytest.raises(ValueError, match=f"Jet-Nemotron does not support .*{named}"):
        engine_config(jet.TINY, **options)
