"""Speculative decoding through real vLLM, on the CPU in float32."""

from types import SimpleNamespace

import pytest

from testbed import vllm_interpreted
from testbed.cases import sparse_mla_mtp as mtp
from testbed.vllm_engine import ON_GPU, Engine
from tests.vllm_plugin.test_sparse_mla import BACKEND, RAN_ON_REFERENCE
from vllm_plugin.sparse_mla import speculation

pytestmark = pytest.mark.slow

MTP = {"method": "mtp", "num_speculative_tokens": mtp.DRAFTS}
OPTIONS = {"attention_backend": BACKEND, "max_num_batched_tokens": 96, "max_num_seqs": 8}


def drafts(engine):
    """How many were accepted, and how many were made."""
    return [engine.counter(f"vllm:spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft")]


@pytest.mark.skipif(ON_GPU, reason="needs no GPU")
def test_mtp_matches_transformers():
    family = "glm_moe_dsa"
    options = OPTIONS | vllm_interpreted.OPTIONS
    with Engine(mtp.checkpoint(family), speculative_config=MTP, **options) as engine:
        mtp.assert_matches(family, engine.generate(mtp.prompts(family), mtp.NEW_TOKENS, False))
        mtp.assert_some_drafts_accepted(*drafts(engine))
        assert engine.usage() >= RAN_ON_REFERENCE


def test_it_is_refused_on_cuda(monkeypatch):
    from vllm import platforms

    monkeypatch.setitem(vars(platforms), "current_platform", SimpleNamespace(is_cuda=lambda: True))
    config = SimpleNamespace(speculative_config=SimpleNamespace(**MTP))
    assert speculation.unsupported(config) == ["--speculative-config"]
