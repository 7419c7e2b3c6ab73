"""Speculation and the features that meet it: on the CPU in float32, and on a GPU in CUDA graphs."""

import json

import pytest
import torch

from testbed import vllm_interpreted
from testbed.cases import sparse_mla_mtp as mtp
from testbed.cases.sparse_mla import FAMILIES
from testbed.vllm_engine import ON_GPU, Engine, serve
from tests.support.load import run_load
from tests.vllm_plugin.test_server import assert_holds_no_cache, assert_survives_preemption, metric
from tests.vllm_plugin.test_sparse_mla import BACKEND, RAN_ON_REFERENCE, cache_rows
from tests.vllm_plugin.test_sparse_mla_gpu import assert_ran_in_graphs

pytestmark = pytest.mark.slow
on_cpu = pytest.mark.skipif(ON_GPU, reason="it needs float32, and two devices")

MTP = {"method": "mtp", "num_speculative_tokens": mtp.DRAFTS}
OPTIONS = {"attention_backend": BACKEND, "max_num_batched_tokens": 96, "max_num_seqs": 8}
INTERPRETED = OPTIONS | vllm_interpreted.OPTIONS


def drafts(engine):
    """How many were accepted, and how many were made."""
    return [engine.counter(f"vllm:spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft")]


def generate(engine, prompts):
    answers = engine.generate(prompts, mtp.NEW_TOKENS, False)
    assert engine.usage() >= RAN_ON_REFERENCE
    return answers


@on_cpu
def test_mtp_on_two_ranks_that_share_the_cache():
    """With GLM's defaults: every rank computes all queries, and results go all-to-all."""
    family = "glm_moe_dsa"
    options = INTERPRETED | {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    options |= {"cp_kv_cache_interleave_size": 4, "block_size": 16}
    with Engine(mtp.checkpoint(family), speculative_config=MTP, **options) as engine:
        # The shorter prompt: the interpreter merges each token's heads one by one.
        mtp.assert_matches(family, generate(engine, mtp.prompts(family)[1:]))
        first, second, third = engine.counter("vllm:spec_decode_num_accepted_tokens_per_pos")
        print(f"accepted at each draft step: {first}, {second}, {third}")
        assert 0 < second <= first < engine.counter("vllm:spec_decode_num_drafts")
        assert ("topk_positions", "reference") in engine.usage()  # only the ranks' merge calls it


@on_cpu
def test_ngram():
    family = "deepseek_v32"
    ngram = MTP | {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with Engine(mtp.checkpoint(family), speculative_config=ngram, **INTERPRETED) as engine:
        mtp.assert_matches(family, generate(engine, [mtp.repeating_prompt()]))
        accepted, drafted = drafts(engine)
        print(f"{accepted} of {drafted} drafts were accepted")
        assert 0 < accepted < drafted


@on_cpu
def test_mtp_with_the_fp8_cache():
    family = "deepseek_v32"
    options = INTERPRETED | {"speculative_config": MTP, "kv_cache_dtype": "fp8_ds_mla"}
    with Engine(mtp.checkpoint(family), **options) as engine:
        answers = generate(engine, mtp.prompts(family))
        mtp.assert_close(family, answers, torch.float32, fp8_cache=True)
        mtp.assert_some_drafts_accepted(*drafts(engine))
        assert engine.call(cache_rows) == {(torch.uint8, 64, 656), (torch.uint8, 64, 132)}


@on_cpu
def test_mtp_on_two_data_parallel_ranks_idle_and_under_load():
    family = "glm_moe_dsa"
    flags = ["--speculative-config", json.dumps(MTP), "--max-num-batched-tokens", 96]
    flags += ["--data-parallel-size", 2, "--enable-expert-parallel", "--api-server-count", 1]
    flags += ["--block-size", 16, "--num-gpu-blocks-override", 16, "--max-model-len", 192]
    with serve(mtp.checkpoint(family), *flags, **vllm_interpreted.SERVER) as server:
        for rank, prompt in enumerate(mtp.prompts(family)):
            # The other rank has no request, but half of the experts.
            server.headers = {"X-data-parallel-rank": str(rank)}
            mtp.assert_matches(family, [server.complete(prompt, mtp.NEW_TOKENS)])
            assert metric(server, "prompt_tokens_total", engine=rank) == len(prompt)
        assert "Local/global number of experts: 4/8" in server.log()
        counts = (f"spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft"))
        mtp.assert_some_drafts_accepted(*(metric(server, name) for name in counts))
        assert_survives_preemption(server, (mtp.prompts(family)[-1], 12), clients=12)
        server.headers = {}
        run_load(server, [(p, count) for p in mtp.prompts(family) for count in (2, 6)], rounds=2)
        assert_holds_no_cache(server)
        assert server.usage() >= RAN_ON_REFERENCE


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "cache"), [*zip(FAMILIES, ("auto", "fp8_ds_mla"), strict=True)])
def test_mtp_in_cuda_graphs(family, cache):
    options = OPTIONS | {"speculative_config": MTP, "kv_cache_dtype": cache}
    with Engine(mtp.checkpoint(family), **options) as engine:
        compiled = engine.kernels()
        answers = engine.generate(mtp.BATCH, 64, False)
        mtp.assert_some_drafts_accepted(*drafts(engine))
        assert_ran_in_graphs(engine)
        assert engine.kernels() == compiled
    mtp.assert_close(family, answers, fp8_cache=cache != "auto")
