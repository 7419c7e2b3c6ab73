"""When the sparse backend is chosen, and what it refuses before any worker starts."""

import json
import re
from importlib import import_module
from types import SimpleNamespace

import pytest

from shared_ops.models.families import DEEPSEEK_V4, GLM_53_FLASH, families
from testbed import vllm_engine
from testbed.cases import jet_nemotron
from testbed.cases.sparse_mla import checkpoint
from testbed.cases.sparse_mla_released import released_config
from tests.vllm_plugin.test_sparse_mla import BACKEND
from vllm_plugin.sparse_mla import choice

pytestmark = pytest.mark.slow

MTP = {"method": "mtp", "num_speculative_tokens": 2}
LORA = {"enable_lora": True}
DCP = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
EXPERTS_APART = {"enable_expert_parallel": True}
PARTS = [{"kv_connector": "NixlConnector"}, {"kv_connector": "LMCacheConnectorV1"}]


def connector(name, **options):
    from vllm.config import KVTransferConfig

    return {"kv_transfer_config": KVTransferConfig(kv_connector=name, kv_role="kv_both", **options)}


def engine_config(model=None, **options):
    return vllm_engine.engine_config(
        model or checkpoint("glm_moe_dsa", num_nextn_predict_layers=1), **options
    )


def model_class(config):
    model = config.model_config
    return model.registry.resolve_model_cls(model.architectures, model_config=model)[0]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2"),
        ({"kv_cache_dtype_skip_layers": ["0"]}, "--kv-cache-dtype-skip-layers"),
        ({"block_size": 24}, "--block-size 24"),
        ({"prefix_match_unit": 16}, "--prefix-match-unit"),
        ({"speculative_config": MTP | {"kv_cache_dtype": "fp8"}}, "its own kv_cache_dtype"),
        ({"speculative_config": MTP, "pipeline_parallel_size": 2}, "with --pipeline-parallel-size"),
        ({"speculative_config": MTP | {"method": "suffix"}}, "method suffix"),
        (
            {"speculative_config": MTP | {"draft_decode_context_parallel_size": 1}} | DCP,
            "its own draft_decode_context_parallel_size",
        ),
        (LORA | {"fully_sharded_loras": True}, "--fully-sharded-loras"),
        (LORA | {"speculative_config": MTP}, "--enable-lora with --speculative-config"),
        (LORA | DCP, "--enable-lora with --decode-context-parallel-size"),
        (
            LORA | {"tensor_parallel_size": 2, "data_parallel_size": 2} | EXPERTS_APART,
            "--enable-lora with data, tensor and expert parallelism",
        ),
        (connector("ExampleConnector"), "--kv-transfer-config with ExampleConnector"),
        (connector("MooncakeConnector"), "MooncakeConnector (it cannot tell a peer's page format"),
        (connector("NixlConnector", kv_connector_module_path="mine"), "with mine.NixlConnector"),
        (
            connector("MultiConnector", kv_connector_extra_config={"connectors": PARTS}),
            "--kv-transfer-config with LMCacheConnectorV1",
        ),
        ({"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"}, "backend lmcache"),
        (connector("NixlConnector") | {"block_size": 16}, "--block-size 16 with a KV connector"),
        ({"kv_offloading_size": 1} | DCP, "--decode-context-parallel-size with a KV connector"),
        ({"pipeline_parallel_size": 4} | DCP, "a pipeline stage that begins at a layer without"),
        ({"attention_config": {"indexer_kv_dtype": "mxfp4"}}, "indexer_kv_dtype mxfp4"),
        ({"attention_config": {"use_non_causal": True}}, "use_non_causal"),
        ({"hf_overrides": {"kv_lora_rank": 256}}, "kv_lora_rank=256"),
        ({"pipeline_parallel_size": 5}, "--pipeline-parallel-size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_option_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=f"{BACKEND} does not support .*{re.escape(named)}"):
        engine_config(attention_backend=BACKEND, **options)


def test_stored_pages_have_stock_keys_only_on_trust(monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils

    def first_key(name="MooncakeStoreConnector", **options):
        config = engine_config(**connector(name), **options)
        KVConnectorBase_V1.__init__(SimpleNamespace(), config, None, None)
        kv_cache_utils.init_none_hash(sha256)
        return kv_cache_utils.hash_block_tokens(sha256, None, range(64))

    monkeypatch.setattr(choice, "_gap_in_vllm", lambda family: None)
    monkeypatch.setattr("vllm_plugin.cpu.platform._needs_a_device", lambda transfer: False)
    ours, stock = first_key(attention_backend=BACKEND), first_key()
    assert kv_cache_utils.get_none_hash_seed() == kv_cache_utils.DEFAULT_NONE_HASH_SEED
    assert ours != stock
    monkeypatch.setenv("TWINHULL_TRUST_PAGES", "on")
    assert first_key("MooncakeConnector", attention_backend=BACKEND) == stock


def test_another_family_gets_no_serving_feature(monkeypatch):
    monkeypatch.setattr("vllm_plugin.sparse_mla.options._HAVE_SERVING_FEATURES", ())
    with pytest.raises(ValueError, match="--speculative-config with GLM-5; --data-parallel-size w"):
        engine_config(attention_backend=BACKEND, speculative_config=MTP, data_parallel_size=2)


def test_another_architecture_is_refused():
    with pytest.raises(ValueError, match=f"{BACKEND} does not support JetNemotronForCausalLM"):
        engine_config(jet_nemotron.TINY, attention_backend=BACKEND)


@pytest.mark.parametrize("stages", [1, 2, 3, 8, 16])
def test_glm_5_2s_released_config_needs_no_override(tmp_path, stages):
    released = released_config("GLM-5.2-FP8")
    del released["quantization_config"]  # which the CPU platform refuses
    (tmp_path / "config.json").write_text(json.dumps(released))
    config = engine_config(tmp_path, attention_backend=BACKEND, pipeline_parallel_size=stages)
    assert config.model_config.hf_config.index_topk_pattern == "FF" + "FSSS" * 19


def test_the_user_may_share_more_layers_than_the_checkpoint():
    config = engine_config(attention_backend=BACKEND, hf_overrides={"index_topk_pattern": "FSSS"})
    assert config.model_config.hf_config.indexer_types == ["full", *["shared"] * 3]


@pytest.mark.parametrize(("asked", "served"), [("auto", "fp8_ds_mla"), ("bfloat16", "bfloat16")])
def test_a_checkpoint_that_asks_for_an_fp8_cache_gets_it_unless_overruled(
    monkeypatch, asked, served
):
    from vllm.engine import arg_utils

    # The CPU platform refuses the weights, so only vLLM's choice of cache sees their config.
    scheme = released_config("GLM-5.2-NVFP4")["quantization_config"]
    model = SimpleNamespace(hf_config=SimpleNamespace(quantization_config=scheme))
    resolve = arg_utils.resolve_kv_cache_dtype_string
    monkeypatch.setattr(arg_utils, "resolve_kv_cache_dtype_string", lambda d, _: resolve(d, model))
    config = engine_config(attention_backend=BACKEND, kv_cache_dtype=asked, dtype="bfloat16")
    assert config.cache_config.cache_dtype == served


def test_compiled_graphs_are_cut_where_a_step_is_read():
    import torch
    from vllm.config import CompilationConfig, CompilationMode

    engine_config(attention_backend=BACKEND)
    compilation = CompilationConfig(mode=CompilationMode.VLLM_COMPILE)
    compilation.set_splitting_ops_for_v1("naive")
    import_module("vllm_plugin.sparse_mla.indexer")
    import_module("vllm_plugin.sparse_mla.layer")
    for op in (torch.ops.twinhull.vllm_select_keys, torch.ops.twinhull.vllm_prepare_latents):
        assert op.default.name() in compilation.splitting_ops


@pytest.mark.parametrize("name", ["fp8", "fp8_e4m3", "fp8_ds_mla"])
def test_each_name_for_fp8_means_the_one_format(name):
    config = engine_config(attention_backend=BACKEND, kv_cache_dtype=name)
    assert config.cache_config.cache_dtype == "fp8_ds_mla"


def test_where_vllm_has_its_own_nothing_changes_without_the_flag(monkeypatch):
    monkeypatch.setattr(choice, "_gap_in_vllm", lambda family: None)
    assert model_class(engine_config(attention_backend=BACKEND)).__name__ == "SparseMLAForCausalLM"
    stock = engine_config(kv_cache_dtype="fp8")
    assert stock.attention_config.backend is None
    assert stock.cache_config.cache_dtype == "fp8"
    assert model_class(stock).__module__.startswith("vllm.")


@pytest.mark.parametrize(
    ("gpu_has_deep_gemm", "installed", "can_compile", "switched_on", "gap"),
    [
        (True, True, True, "1", None),
        (True, True, False, "0", None),
        (False, True, False, "1", "no sparse MLA for this GPU"),
        (True, False, False, "1", "not installed"),
        (True, True, False, "1", "nvcc"),
    ],
)
def test_on_cuda_it_fills_only_a_gap(
    monkeypatch, gpu_has_deep_gemm, installed, can_compile, switched_on, gap
):
    from vllm import platforms
    from vllm.utils import deep_gemm, import_utils

    cuda = SimpleNamespace(is_cuda=lambda: True, support_deep_gemm=lambda: gpu_has_deep_gemm)
    monkeypatch.setitem(vars(platforms), "current_platform", cuda)
    monkeypatch.setattr(deep_gemm, "has_deep_gemm", lambda: installed)
    monkeypatch.setattr(deep_gemm, "is_deep_gemm_supported", lambda: can_compile)
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", switched_on)
    monkeypatch.setattr(import_utils, "has_tilelang", lambda: True)
    for family in families("sparse_mla"):
        found = choice._gap_in_vllm(family)
        assert found is None if gap is None else gap in found
    monkeypatch.setattr(import_utils, "has_tilelang", lambda: False)
    for family in families("sparse_mla"):
        expected = gap or ("TileLang" if family in (DEEPSEEK_V4, GLM_53_FLASH) else None)
        found = choice._gap_in_vllm(family)
        assert found is None if expected is None else expected in found
