"""MTP through real SGLang, on the CPU in float32."""

import pytest
import torch

from sglang_plugin.sparse_mla import speculation
from testbed.cases import sparse_mla_mtp as mtp
from testbed.cases.sparse_mla import checkpoint
from testbed.sglang_interpreted import InterpretedServer
from tests.sglang_plugin.test_sparse_mla import BACKEND, FLAGS, FLOAT32, backends_of

pytestmark = pytest.mark.slow

MTP = (
    *("--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", 1),
    *("--speculative-num-steps", mtp.DRAFTS, "--speculative-num-draft-tokens", mtp.DRAFTS + 1),
)
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")


def assert_some_drafts_accepted(server, prompts, max_tokens):
    sampling = {"temperature": 0, "max_new_tokens": max_tokens, "ignore_eos": True}
    replies = server.post("/generate", input_ids=prompts, sampling_params=sampling)
    counts = (
        sum(reply["meta_info"][name] for reply in replies)
        for name in ("spec_num_correct_drafts", "spec_verify_ct")
    )
    accepted, steps = counts
    mtp.assert_some_drafts_accepted(accepted, steps * mtp.DRAFTS)


@on_cpu
def test_mtp_matches_transformers():
    family = "glm_moe_dsa"
    with InterpretedServer(mtp.checkpoint(family), *FLAGS, *FLOAT32, *MTP) as server:
        mtp.assert_matches(family, server.generate(mtp.prompts(family), mtp.NEW_TOKENS))
        assert_some_drafts_accepted(server, mtp.prompts(family), mtp.NEW_TOKENS)
        assert backends_of(server) == {"reference"}


@on_cpu
def test_other_speculation_is_refused_by_name(resolve, monkeypatch):
    model = mtp.checkpoint("glm_moe_dsa")
    with pytest.raises(ValueError, match="does not support --speculative-algorithm EAGLE"):
        resolve(model, *BACKEND, *MTP)
    monkeypatch.setattr(speculation, "OFFERED", True)
    with pytest.raises(ValueError, match="does not support --speculative-algorithm EAGLE"):
        resolve(checkpoint("glm_moe_dsa"), *BACKEND, *MTP)  # which has no MTP layer
    with pytest.raises(ValueError, match="does not support --speculative-eagle-topk 2"):
        resolve(model, *BACKEND, *MTP, "--speculative-eagle-topk", 2)
