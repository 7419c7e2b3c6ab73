"""What the launcher decides, and what it refuses before any worker starts."""

import json

import pytest
import torch

from sglang_plugin import features
from sglang_plugin.jet.registration import ARCHITECTURE, reason_to_keep_sglangs
from testbed.cases import jet_nemotron as jet
from testbed.cases import tiny_llama
from testbed.cases.sparse_mla import checkpoint
from tests.sglang_plugin import neighbours

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="resolves on the CPU platform"),
]

SPARSE = ("--attention-backend", "twinhull_sparse_mla")


def test_laptop_defaults_yield_to_the_users_flags(resolve):
    defaults = resolve(jet.TINY)
    assert (defaults.device, defaults.attention_backend) == ("cpu", "torch_native")
    assert (defaults.max_total_tokens, defaults.max_mamba_cache_size) == (16384, 64)
    chosen = resolve(jet.TINY, "--max-total-tokens", 999, "--max-running-requests", 2)
    assert (chosen.max_total_tokens, chosen.max_mamba_cache_size) == (999, 8)


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-torch-compile",
        "--enable-hierarchical-cache",
        "--enable-memory-saver",
        "--offload-group-size 2",
        "--enable-paged-experts",
        "--moe-a2a-backend deepep",
        "--enable-single-batch-overlap",
        "--enable-eplb",
        "--expert-distribution-recorder-mode stat",
        "--enable-return-routed-experts",
        "--enable-forward-pass-metrics",
        "--kv-canary log",
    ],
)
def test_the_cpu_platform_refuses_what_needs_a_gpu(resolve, flags):
    with pytest.raises(ValueError, match=f"a CPU on the twinhull platform .* {flags}"):
        resolve(jet.TINY, *flags.split())


@pytest.mark.parametrize("size", ["2B", "4B"])
def test_released_configs_load_without_remote_code(resolve, tmp_path, size):
    from sglang.srt.hf_transformers import get_config

    from sglang_plugin.jet.config import JetNemotronConfig

    (tmp_path / "config.json").write_text(json.dumps(jet.config_dict(size)))
    assert resolve(tmp_path).uses_mamba_radix_cache
    assert type(get_config(str(tmp_path), trust_remote_code=False)) is JetNemotronConfig


@pytest.mark.parametrize(
    "flags",
    [
        ("--kv-cache-dtype", "fp8_e5m2"),
        ("--prefill-attention-backend", "triton"),
        ("--enable-nvidia-megakernel",),
        ("--dsa-decode-backend", "fa3"),
        ("--enable-hisparse",),
        ("--is-embedding",),
    ],
    ids=lambda flags: flags[0],
)
def test_sparse_mla_refuses_an_option_by_name(resolve, flags):
    with pytest.raises(ValueError, match=f"twinhull_sparse_mla does not support.* {flags[0]}"):
        resolve(checkpoint("deepseek_v32"), *SPARSE, *flags)


def test_sparse_mla_is_the_platforms_default_for_a_model_with_an_indexer(resolve):
    assert resolve(checkpoint("glm_moe_dsa")).attention_backend == "twinhull_sparse_mla"


def test_the_cpu_platform_refuses_other_models_quantised_weights(resolve, tmp_path):
    tiny_llama.write_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="cannot run fp8 weights on a CPU"):
        resolve(tmp_path, "--quantization", "fp8")


def test_sparse_mla_refuses_other_models(resolve):
    with pytest.raises(ValueError, match="this JetNemotronForCausalLM is not one"):
        resolve(jet.TINY, *SPARSE)
    with pytest.raises(ValueError, match="a model with index_local_tokens=16"):
        resolve(checkpoint("deepseek_v32", index_local_tokens=16), *SPARSE)


def test_a_failed_hook_stops_only_the_server_that_needs_it(resolve, monkeypatch):
    monkeypatch.setitem(features.failures, "sparse_mla", "HookError: it moved")
    with pytest.raises(RuntimeError, match=r"cannot honour .*_sparse_mla: HookError: it moved"):
        resolve(checkpoint("deepseek_v32"), *SPARSE)
    assert resolve(jet.TINY).attention_backend == "torch_native"


def test_the_users_own_jet_nemotron_is_left_in_place(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in neighbours.write_model_package(tmp_path, ARCHITECTURE).items():
        monkeypatch.setenv(name, value)
    assert "SGLANG_EXTERNAL_MODEL_PACKAGE has its own" in reason_to_keep_sglangs.__wrapped__()
