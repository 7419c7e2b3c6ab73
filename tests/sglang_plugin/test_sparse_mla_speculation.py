"""MTP and n-gram speculation through real SGLang."""

import numpy as np
import pytest
import torch

from sglang_plugin.sparse_mla.speculation import longest_chains
from testbed import sglang_graphs
from testbed.cases import sparse_mla_mtp as mtp
from testbed.cases.sparse_mla import FAMILIES
from testbed.sglang_interpreted import REPLAY_GRAPHS, InterpretedServer
from testbed.sglang_server import SglangServer
from tests.sglang_plugin.test_sparse_mla import FLAGS, FLOAT32, FP8_CACHE, backends_of
from tests.support.load import crowd_until_preempted, run_load
from tests.support.older_gpu import KERNEL_BACKENDS

pytestmark = pytest.mark.slow

MTP = (
    *("--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", 1),
    *("--speculative-num-steps", mtp.DRAFTS, "--speculative-num-draft-tokens", mtp.DRAFTS + 1),
)
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")


def assert_some_drafts_accepted(answers):
    accepted = sum(answer.accepted_drafts for answer in answers)
    mtp.assert_some_drafts_accepted(accepted, sum(a.verifications for a in answers) * mtp.DRAFTS)


def assert_mtp_works(server, family, **request):
    answers = server.generate(mtp.prompts(family), mtp.NEW_TOKENS, **request)
    mtp.assert_matches(family, answers)
    assert_some_drafts_accepted(answers)
    assert backends_of(server) == {"reference"}
    return answers


@on_cpu
def test_mtp_matches_transformers_in_replayed_steps_and_holds_under_load():
    family = "glm_moe_dsa"
    graphs = (REPLAY_GRAPHS, "--cuda-graph-bs-decode", 2)  # larger batches run eagerly
    flags = (*FLAGS, *FLOAT32, *MTP, *graphs, "--max-total-tokens", 512)
    with InterpretedServer(mtp.checkpoint(family), *flags) as server:
        assert_mtp_works(server, family)
        for phase in sglang_graphs.RUNNERS:
            for batch in ("full", "padded"):
                assert f"{batch} {phase} {sglang_graphs.REPLAYED}" in server.log()
        jobs = [(prompt, count) for prompt in mtp.prompts(family) for count in (1, 5, 12)]
        run_load(server, jobs, rounds=2)
        crowd_until_preempted(server, jobs[-1], server.retractions, clients=12)


@on_cpu
def test_mtp_on_an_fp8_cache():
    family = "deepseek_v32"
    with InterpretedServer(
        mtp.checkpoint(family), *FLAGS, *FP8_CACHE, *MTP, "--skip-server-warmup"
    ) as server:
        answers = server.generate(mtp.BATCH[1:], 24)
        assert backends_of(server) == {"reference"}
    assert_some_drafts_accepted(answers)
    mtp.assert_close(family, answers, fp8_cache=True)


def test_a_tree_of_ngrams_is_cut_to_its_longest_branch():
    parents = [[0, 0, 0, 2, 3], [0, 0, 0, 0, 0]]
    masks = np.tile(np.eye(5, dtype=np.int64), (2, 1, 1))
    for mask, row in zip(masks, parents, strict=True):
        for draft, parent in enumerate(row):
            mask[draft] |= mask[parent]
    tokens, chains = longest_chains(np.array([[7, 8, 9, 10, 11], [5, 0, 0, 0, 0]]), masks)
    assert tokens.tolist() == [[7, 9, 10, 11, 0], [5, 0, 0, 0, 0]]
    assert (chains == np.tri(5)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "cache"), [*zip(FAMILIES, ("auto", "fp8_e4m3"), strict=True)])
def test_mtp_in_cuda_graphs(family, cache):
    flags = (*FLAGS, *MTP, "--kv-cache-dtype", cache, "--decode-log-interval", 1)
    width = 512  # the least that SGLang's CUDA kernel for the draft's two norms takes
    with SglangServer(mtp.checkpoint(family, width), *flags, gpu=True, stock=True) as server:
        compiled = server.kernels()
        answers = server.generate(mtp.BATCH, 64)
        assert_some_drafts_accepted(answers)
        assert backends_of(server) <= KERNEL_BACKENDS
        assert server.replayed_graphs()
        assert "Capture draft extend CUDA graph end" in server.log()
        assert server.kernels() == compiled
    mtp.assert_close(family, answers, fp8_cache=cache != "auto", hidden_size=width)
