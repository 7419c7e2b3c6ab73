"""Sparse MLA with SGLang's serving features, several to an engine, on the CPU in float32."""

import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from testbed.cases import sparse_mla_adapters as adapters
from testbed.cases import sparse_mla_mtp as mtp
from testbed.cases import sparse_mla_reference as reference
from testbed.cases.sparse_mla import VOCAB_SIZE, checkpoint
from testbed.logprobs import assert_matches, random_prompts, reference_logprobs
from testbed.server import _reserve_ports
from testbed.sglang_interpreted import SCORED, InterpretedServer
from testbed.sglang_server import SglangServer
from tests.sglang_plugin.test_sparse_mla import FLAGS, FLOAT32, backends_of
from tests.sglang_plugin.test_sparse_mla_speculation import (
    MTP,
    assert_mtp_works,
    assert_some_drafts_accepted,
    on_cpu,
)

pytestmark = [pytest.mark.slow, on_cpu]

GLM, V32 = "glm_moe_dsa", "deepseek_v32"
COMMON = (*FLAGS, *FLOAT32, "--skip-server-warmup")
DCP = ("--tp", 2, "--dcp-size", 2, "--dcp-comm-backend", "a2a")  # as on CUDA


def test_context_parallelism_with_mtp_and_a_split_prefill():
    flags = (*COMMON, *MTP, *DCP, "--max-total-tokens", 320, "--admin-api-key", "test")
    with InterpretedServer(mtp.checkpoint(GLM), *flags) as server:
        server.headers["Authorization"] = "Bearer test"
        reply = server.request("/update_weights_from_disk", {"model_path": str(checkpoint(GLM))})
        assert (reply.status_code, "--no-dcp-replicate-q-proj" in reply.text) == (400, True)
        assert_mtp_works(server, GLM)
        # More rows than either rank has.
        long_prompt = reference.settled_prompt(mtp._model(GLM), 330, 1)
        mtp.assert_matches(GLM, server.generate([long_prompt], 1, prompt_logprobs=True))
        shares = [
            tuple(map(int, pair)) for pair in re.findall(rf"{SCORED} (\d+) of (\d+)", server.log())
        ]
    assert shares
    assert all(abs(2 * own - tokens) <= 1 for own, tokens in shares)


@pytest.mark.exhaustive
def test_context_parallelism_in_16_bits_where_a_rank_projects_every_head():
    flags = (*FLAGS, *DCP, "--skip-server-warmup")
    with InterpretedServer(mtp.checkpoint(GLM), *flags) as server:
        answers = server.generate(mtp.BATCH[3:], 14)
        assert "prepared full-head Q weights for 2 MLA layers" in server.log()
    mtp.assert_close(GLM, answers)


def ranks_that_prefilled(server):
    """The health check's prompt of one token is left out."""
    return set(re.findall(r"DP(\d) .*\] Prefill batch.* #new-token: \d\d", server.log()))


def test_data_and_expert_parallelism_with_mtp_and_an_idle_rank():
    ranks = ("--tp", 2, "--attn-dp-size", 2, "--ep-size", 2, "--chunked-prefill-size", 128)
    with InterpretedServer(mtp.checkpoint(GLM), *COMMON, *MTP, *ranks) as server:
        assert_mtp_works(server, GLM, routed_dp_rank=1)
        assert ranks_that_prefilled(server) == {"1"}
        prompts = [*mtp.prompts(GLM), *mtp.prompts(GLM), mtp.prompts(GLM)[1]]  # uneven batches
        answers = server.generate(prompts, mtp.NEW_TOKENS)
        assert ranks_that_prefilled(server) == {"0", "1"}
    mtp.assert_matches(GLM, answers)
    assert_some_drafts_accepted(answers)


class TestDeterministicWithHiCacheAndNgrams:
    @pytest.fixture(scope="class")
    @classmethod
    def store(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("pages")

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, store):
        flags = (
            *("--enable-deterministic-inference", "--max-total-tokens", 448),
            *("--enable-hierarchical-cache", "--hicache-ratio", 8),
            *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"),
            *(
                "--hicache-storage-backend",
                "file",
                "--hicache-storage-prefetch-policy",
                "wait_complete",
            ),
            *("--hicache-storage-backend-extra-config", '{"prefetch_threshold": 64}'),
            *("--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", 4),
        )
        env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(store)}
        with InterpretedServer(checkpoint(V32), *COMMON, *flags, env=env) as server:
            yield server

    @pytest.fixture(scope="class")
    @classmethod
    def alone(cls, server):
        (answer,) = server.generate(reference.prompts(V32)[:1], reference.NEW_TOKENS)
        reference.assert_matches(V32, answer)
        assert answer.cached_tokens == 0
        return answer

    @staticmethod
    def overwrite(server, seed):
        server.generate(random_prompts([256, 256], VOCAB_SIZE, seed), 1)

    def test_a_batch_and_a_cached_prefix_change_no_bit(self, server, alone):
        cached, *others = server.generate(reference.prompts(V32), reference.NEW_TOKENS)
        assert (cached.cached_tokens, cached.logprobs) == (128, alone.logprobs)
        prompts = reference.prompts(V32)[::-1]
        *_, batched = server.generate(prompts, reference.NEW_TOKENS, cache_salt="anew")
        assert (batched.cached_tokens, batched.logprobs) == (0, alone.logprobs)
        for answer in others:
            reference.assert_matches(V32, answer)

    def test_ngrams_are_accepted_once_they_have_been_seen(self, server, alone):
        (again,) = server.generate([alone.prompt], reference.NEW_TOKENS)
        assert again.logprobs == alone.logprobs
        assert alone.accepted_drafts == 0 < again.accepted_drafts

    def test_a_prefix_comes_back_from_the_host(self, server, alone):
        self.overwrite(server, seed=1)
        (again,) = server.generate([alone.prompt], reference.NEW_TOKENS)
        assert (again.cached_by_tier["host"], again.logprobs) == (128, alone.logprobs)

    def test_a_prefix_comes_back_from_storage(self, server, alone):
        server.flush_cache()
        self.overwrite(server, seed=2)
        (again,) = server.generate([alone.prompt], reference.NEW_TOKENS)
        assert (again.cached_by_tier["storage"], again.logprobs) == (128, alone.logprobs)

    def test_pages_under_sglangs_own_keys_are_not_read(self, server, alone, store):
        self.overwrite(server, seed=3)
        server.flush_cache()
        pages = list(store.rglob("*.bin"))
        assert pages
        for page in pages:
            assert "-twinhull_rotated" in page.name
            page.rename(page.with_name(page.name.replace("-twinhull_rotated", "")))
        (again,) = server.generate([alone.prompt], reference.NEW_TOKENS)
        assert (again.cached_tokens, again.logprobs) == (0, alone.logprobs)


def test_two_adapters_and_the_base_model_in_one_batch(tmp_path):
    shape = {"num_hidden_layers": 2, "index_topk_pattern": "FS"}
    model = checkpoint(GLM, **shape)
    on_indexer = adapters.adapter(model, adapters.INDEXER)
    # SGLang alone would skip kv_a_proj_with_mqa without q_a_proj.
    on_attention = adapters.adapter(model, adapters.ATTENTION[1:], rank=8)
    flags = ("--lora-paths", f"i={on_indexer.folder}", f"a={on_attention.folder}")
    factors = adapters.random_factors(model, ("wk",), 4)
    on_a_shared_layer = {name.replace(".0.", ".1."): factor for name, factor in factors.items()}
    refused = {
        "layers.1.self_attn.indexer.wk": (on_a_shared_layer, ["wk"], 4, {}),
        "layers.0.self_attn.indexer.wk": (factors, ["o_proj"], 4, {}),
        "has shape": (factors, ["wk"], 8, {}),
        "only one of lora_A and lora_B": (dict([*factors.items()][1:]), ["wk"], 4, {}),
        "use_rslora": (factors, ["wk"], 4, {"use_rslora": True}),
        "cannot target all-linear": (factors, "all-linear", 4, {}),
    }
    base_prompt = reference.settled_prompt(on_indexer.base, 40)
    env = {"TRITON_INTERPRET": "1"}  # for kv_b_proj
    with SglangServer(model, *COMMON, *flags, "--admin-api-key", "test", env=env) as server:
        for number, (cause, (*adapter, options)) in enumerate(refused.items()):
            folder = adapters.write_adapter(tmp_path / str(number), *adapter, **options)
            reply = server.request(
                "/load_lora_adapter", {"lora_name": "no", "lora_path": str(folder)}
            )
            assert (reply.status_code, cause in reply.text) == (400, True), reply.text
        prompts = [on_indexer.prompt, base_prompt, on_attention.prompt]
        answers = server.generate(prompts, 2, True, lora_path=["i", None, "a"])
        assert backends_of(server) == {"reference"}
    on_indexer.assert_applied(answers[0])
    assert_matches(answers[1], reference_logprobs(on_indexer.base, answers[1].sequence))
    on_attention.assert_applied(answers[2])


@pytest.mark.skipif(not find_spec("nixl"), reason="needs NIXL")
def test_disaggregation_over_nixl_with_mtp():
    def server(mode):
        transport = ("--disaggregation-mode", mode, "--disaggregation-transfer-backend", "nixl")
        bootstrap = ("--disaggregation-bootstrap-port", port)
        return InterpretedServer(mtp.checkpoint(GLM), *COMMON, *MTP, *transport, *bootstrap)

    port, lock = _reserve_ports()
    with (
        lock,
        ThreadPoolExecutor() as pool,
        server("prefill") as prefiller,
        server("decode") as decoder,
    ):
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": [1, 2]}
        prefilled = pool.submit(prefiller.generate, mtp.prompts(GLM), mtp.NEW_TOKENS, **room)
        assert_mtp_works(decoder, GLM, **room)
        assert [len(answer.tokens) for answer in prefilled.result()] == [1, 1]
        assert "Prefill batch" in prefiller.log()
        assert "Prefill batch" not in decoder.log()
