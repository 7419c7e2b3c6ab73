"""Jet-Nemotron through real SGLang, against the authors' outputs."""

import gzip

import pytest

from testbed.cases import jet_nemotron as jet
from testbed.cases.jet_stored import write_sharded_state
from testbed.logprobs import random_prompts
from testbed.sglang_server import SglangServer
from tests.sglang_plugin import neighbours
from tests.support.load import mixed_jobs, run_load

pytestmark = pytest.mark.slow

FLOAT32 = ("--dtype", "float32")
SCARCE_CACHE = ("--max-total-tokens", 640, "--schedule-conservativeness", 0.05)
LONGEST = jet.PROMPTS[-1]


def answers_alone(server):
    return [server.generate([prompt], jet.NEW_TOKENS, True)[0] for prompt in jet.PROMPTS]


def answers_together(server):
    return server.generate(jet.PROMPTS, jet.NEW_TOKENS, True)


def answer_after_prefix_hit(server):
    """A recurrent state is cached where a request ended, so one must end inside the prompt."""
    server.flush_cache()
    server.generate([LONGEST[:200]], 1)
    (answer,) = server.generate([LONGEST], jet.NEW_TOKENS)
    assert answer.cached_tokens == 200
    return answer


class TestOneRank:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        flags = (*FLOAT32, *SCARCE_CACHE, "--chunked-prefill-size", 64, "--admin-api-key", "test")
        with SglangServer(jet.TINY, *flags, as_user=True) as server:
            yield server

    def test_alone(self, server):
        jet.assert_reproduces(answers_alone(server))
        assert server.usage() == {("jet_core", "reference")}

    def test_batched_in_reused_slots(self, server):
        for _ in range(2):
            server.flush_cache()
            jet.assert_reproduces(answers_together(server))

    def test_prefix_hit(self, server):
        jet.assert_reproduces([answer_after_prefix_hit(server)])

    def test_openai_endpoint(self, server):
        jet.assert_reproduces([server.complete(LONGEST, jet.NEW_TOKENS, prompt_logprobs=True)])

    def test_under_load_with_too_little_cache(self, server):
        run_load(server, mixed_jobs(vocab_size=256))

    def test_preempted_requests_resume(self, server):
        answers = server.generate(random_prompts([40] * 10, vocab_size=256), 40)
        assert server.retractions()
        jet.assert_follows_the_formulas(answers, jet.TINY)

    def test_the_profiler_writes_a_trace(self, server, tmp_path):
        options = {"output_dir": str(tmp_path), "with_stack": False}
        server.request("/start_profile", options).raise_for_status()
        server.generate([LONGEST[:8]], 1)
        server.request("/stop_profile").raise_for_status()
        (trace,) = tmp_path.glob("*.trace.json.gz")
        assert b"aten::linear" in gzip.decompress(trace.read_bytes())

    def test_an_update_may_hold_a_few_tensors(self, server, tmp_path):
        tensors = jet.tiny_tensors()
        names = ("model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.up_proj.weight")
        update = {name: tensors[name].flip(0) for name in names}
        server.post(
            "/update_weights_from_disk", model_path=str(jet.write_variant(tmp_path, update))
        )
        answers = server.generate(jet.PROMPTS[3:5], 4, True)
        server.post("/update_weights_from_disk", model_path=str(jet.TINY))
        jet.assert_follows_the_formulas(answers, jet.write_variant(tmp_path, tensors | update))

    def test_window_layers_have_their_own_pool(self, server):
        assert "SWA KV Cache is allocated" in server.log()


def test_two_ranks_in_chunks_of_seven_with_a_window_pool_smaller_than_the_prompt():
    pools = ("--max-total-tokens", 1024, "--swa-full-tokens-ratio", 0.2)
    with SglangServer(jet.TINY, *FLOAT32, *pools, "--tp", 2, "--chunked-prefill-size", 7) as server:
        jet.assert_reproduces([*answers_together(server), answer_after_prefix_hit(server)])
        assert server.usage() == {("jet_core", "reference")}
        assert server.stop()


def test_unusual_fields_and_a_tied_head_that_differs_on_two_ranks(tmp_path):
    folder = jet.write_unusual(tmp_path, "yarn", tie_word_embeddings=True)
    with SglangServer(folder, *FLOAT32, "--tp", 2) as server:
        jet.assert_follows_the_formulas(server.generate(jet.PROMPTS, 8, True), folder)
        assert server.usage() == {("jet_core", "reference")}


def test_the_first_releases_sharded_state_loads(tmp_path):
    folder = write_sharded_state(tmp_path, "sglang")
    with SglangServer(folder, *FLOAT32, "--load-format", "sharded_state") as server:
        jet.assert_reproduces(answers_together(server))
        assert server.usage() == {("jet_core", "reference")}


def test_untied_in_mixed_batches_beside_another_platform_and_the_users_models(tmp_path):
    folder = jet.write_unusual(tmp_path / "untied", "llama3", tie_word_embeddings=False)
    neighbours.write_platform_plugin(tmp_path)
    env = neighbours.on_path(tmp_path) | neighbours.write_model_package(tmp_path, "MyModel")
    flags = ("--disable-radix-cache", "--enable-mixed-chunk", "--chunked-prefill-size", 32)
    with SglangServer(folder, *FLOAT32, *flags, env=env) as server:
        jet.assert_follows_the_formulas(server.generate(jet.PROMPTS, jet.NEW_TOKENS), folder)
        assert server.usage() == {("jet_core", "reference")}
        assert server.log().count("the platform plugin 'vendor' is active") == 1
        assert "the user's model package was imported" in server.log()
