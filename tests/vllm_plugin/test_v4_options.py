"""What vLLM makes of DeepSeek V4 before any kernel runs: refusals, and the layers of an A100."""

import json
import re
import subprocess
import sys

import pytest

from testbed.cases import glm53, jet_nemotron, sparse_mla
from testbed.cases.deepseek_v4 import checkpoint
from testbed.cases.deepseek_v4_released import released_config
from testbed.loopback import child_environment
from testbed.vllm_engine import ON_GPU, engine_config
from tests.vllm_plugin.test_sparse_mla_options import MTP, model_class
from tests.vllm_plugin.test_v4 import BACKEND
from vllm_plugin.sparse_mla import choice

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def inspect_models_in_this_process(monkeypatch):
    from vllm.model_executor.models import registry

    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"speculative_config": MTP}, "--speculative-config"),
        ({"enable_lora": True}, "--enable-lora"),
        ({"kv_offloading_size": 1}, "--kv-offloading-size"),
        ({"data_parallel_size": 2}, "--data-parallel-size"),
        ({"block_size": 64}, "--block-size 64"),
        ({"tensor_parallel_size": 4}, "--tensor-parallel-size 4"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2"),
        ({"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
        ({"enable_ep_weight_filter": True}, "--enable-ep-weight-filter"),
        ({"disable_hybrid_kv_cache_manager": True}, "--disable-hybrid-kv-cache-manager"),
        ({"moe_backend": "deep_gemm_mega_moe"}, "--moe-backend deep_gemm_mega_moe"),
        ({"prefix_match_unit": 4}, "--prefix-match-unit"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"offload_group_size": 2}, "--offload-group-size"),
        ({"runner": "pooling"}, "--runner pooling"),
        ({"hf_overrides": {"sliding_window": 129}}, "sliding_window=129"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_option_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=f"{BACKEND} does not support .*{re.escape(named)}"):
        engine_config(checkpoint(), attention_backend=BACKEND, **options)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (checkpoint, "NHD"),
        (glm53.checkpoint, "BLNHC"),
        (lambda: sparse_mla.checkpoint("glm_moe_dsa"), "LHBNC"),
        (lambda: jet_nemotron.TINY, "BHLNC"),
    ],
    ids=["V4", "GLM-5.3", "GLM-5", "Jet"],
)
def test_each_family_refuses_a_layout_that_cannot_hold_its_caches(monkeypatch, model, layout):
    monkeypatch.setattr(choice, "_gap_in_vllm", lambda family: "as on an A100")
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "BLHNC")
    engine_config(model())
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    with pytest.raises(ValueError, match=f"does not support VLLM_KV_CACHE_LAYOUT={layout}"):
        engine_config(model())


@pytest.mark.parametrize("release", ["DeepSeek-V4-Flash", "DeepSeek-V4-Pro"])
def test_a_released_config_needs_no_override(tmp_path, release):
    released = released_config(release)
    del released["quantization_config"]  # which the CPU platform refuses
    (tmp_path / "config.json").write_text(json.dumps(released))
    config = engine_config(tmp_path, attention_backend=BACKEND, pipeline_parallel_size=2)
    assert config.model_config.hf_config.compress_ratios == released["compress_ratios"][:-1]
    assert model_class(config).__module__ == "vllm_plugin.v4.model"


def test_where_vllm_has_its_own_nothing_changes_without_the_flag(monkeypatch):
    monkeypatch.setattr(choice, "_gap_in_vllm", lambda family: None)
    stock = engine_config(checkpoint())
    assert stock.attention_config.backend is None
    assert model_class(stock).__module__.startswith("vllm.")


@pytest.mark.skipif(ON_GPU, reason="see test_v4_gpu.py")
def test_the_released_weight_formats_load_into_marlins_layers():
    command = [sys.executable, "-m", "tests.vllm_plugin.v4_on_an_a100"]
    run = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-5000:]
    assert re.findall(r"(fp\d) experts loaded", run.stdout) == ["fp4", "fp8"]
