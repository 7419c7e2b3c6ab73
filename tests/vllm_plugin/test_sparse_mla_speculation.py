"""Speculative decoding through real vLLM: on the CPU in float32, and on a GPU in CUDA graphs."""

import pytest

from testbed import vllm_interpreted
from testbed.cases import sparse_mla_mtp as mtp
from testbed.cases.sparse_mla import FAMILIES
from testbed.vllm_engine import ON_GPU, Engine
from tests.vllm_plugin.test_sparse_mla import BACKEND, RAN_ON_REFERENCE
from tests.vllm_plugin.test_sparse_mla_gpu import assert_ran_in_graphs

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
