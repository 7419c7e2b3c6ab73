"""Which serving features the sparse MLA flag takes, and in which company."""

import pytest
import torch

from sglang_plugin.sparse_mla import family
from testbed.cases import sparse_mla_mtp as mtp
from testbed.cases.sparse_mla import checkpoint
from tests.sglang_plugin.test_sparse_mla import BACKEND

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="resolves on the CPU platform"),
]

MTP = "--speculative-algorithm EAGLE"
DCP = "--tp 2 --dcp-size 2"
LORA = "--lora-paths name=folder"
HICACHE = "--enable-hierarchical-cache"
DECODER = "--disaggregation-mode decode"
DETERMINISTIC = "--enable-deterministic-inference"


@pytest.fixture
def resolve_as_on_cuda(resolve, monkeypatch):
    from sglang.srt.platforms import current_platform

    monkeypatch.setattr("sglang_plugin.platforms.registration.ALLOWED_ON_A_CPU", {})
    monkeypatch.setattr(family, "NEED_STOCK_PLATFORM", ())
    monkeypatch.setattr(current_platform, "supports_speculative_algorithm", lambda name: True)
    return lambda flags: resolve(mtp.checkpoint("glm_moe_dsa"), *BACKEND, *flags.split())


@pytest.mark.parametrize("flags", [MTP, DCP, HICACHE, DECODER, DETERMINISTIC])
def test_the_twinhull_platform_refuses_what_needs_sglangs_kernels(resolve, flags):
    option = flags.removeprefix("--tp 2 ")
    with pytest.raises(ValueError, match=f"on the twinhull platform does not support {option}"):
        resolve(mtp.checkpoint("glm_moe_dsa"), *BACKEND, *flags.split())


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        (MTP, "--speculative-eagle-topk 2"),
        (MTP, "--pp-size 2"),
        ("", "--speculative-algorithm STANDALONE"),
        ("--speculative-algorithm NGRAM", "--speculative-ngram-max-bfs-breadth 2"),
        ("--tp 4 --dcp-size 2", "--attn-dp-size 2"),
        (DCP, HICACHE),
        (DCP, DETERMINISTIC),
        (LORA, DETERMINISTIC),
        (f"--tp 2 {LORA}", "--attn-dp-size 2"),
        (HICACHE, "--hicache-storage-backend aibrix"),
        (HICACHE, "--hicache-storage-backend hf3fs"),
        (DECODER, "--disaggregation-decode-enable-offload-kvcache"),
        (DECODER, "--disaggregation-decode-retraction-backup host_pool"),
        ("", "--enable-lmcache"),
        ("", "--rl-on-policy-target fsdp"),
    ],
)
def test_a_combination_is_refused_by_name(resolve_as_on_cuda, flags, refused):
    with pytest.raises(ValueError, match=f"twinhull_sparse_mla .*does not support.* {refused}"):
        resolve_as_on_cuda(f"{flags} {refused}")


def test_a_store_with_bare_keys_is_served_on_trust(resolve_as_on_cuda, monkeypatch):
    monkeypatch.setenv("TWINHULL_TRUST_PAGES", "on")
    args = resolve_as_on_cuda(f"{HICACHE} --hicache-storage-backend hf3fs")
    assert args.hicache_storage_backend == "hf3fs"


def test_mtp_needs_its_layer(resolve, resolve_as_on_cuda):
    with pytest.raises(ValueError, match=f"does not support {MTP} .use NGRAM"):
        resolve(checkpoint("glm_moe_dsa"), *BACKEND, *MTP.split())


def test_lora_on_the_experts_is_refused(resolve_as_on_cuda):
    with pytest.raises(ValueError, match="LoRA cannot target down_proj"):
        resolve_as_on_cuda("--enable-lora --max-lora-rank 8 --lora-target-modules o_proj down_proj")


def test_drafts_form_a_chain_by_default(resolve_as_on_cuda):
    for flags in (MTP, "--speculative-algorithm NGRAM"):
        assert resolve_as_on_cuda(flags).speculative_eagle_topk == 1


def test_context_parallelism_keeps_our_rows(resolve_as_on_cuda):
    args = resolve_as_on_cuda(f"{DCP} --kv-cache-dtype fp8_e4m3")
    assert (args.dsa_prefill_backend, args.dsa_decode_backend) == (None, None)
