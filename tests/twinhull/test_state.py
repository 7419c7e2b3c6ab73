import json
import re
import subprocess
import sys

import pytest
from transformers import CONFIG_MAPPING

from shared_ops.hybrid import HYBRID_FAMILIES, request_memory
from testbed.cases.jet_nemotron import DATA, config_dict
from tests.twinhull.configs import (
    GLM_53,
    JET_2B,
    RELEASED,
    each_resave,
    hub_snapshot,
    save,
    with_numbers_as,
)

STATE_BYTES = 28_753_920
KV_BYTES_A_TOKEN = 2 * 2 * 128 * 2  # K and V, heads, head size, bytes
QWEN3_NEXT = {"model_type": "qwen3_next"}
NEMOTRON_H = {"model_type": "nemotron_h"}


def test_the_2b_at_a_long_context(twinhull):
    words = ("state", JET_2B, "--context", 65536, "--memory", "70GB")
    report = twinhull.json(*words)
    [stage] = report["stages"]
    kv_bytes = 2 * (65536 + 1152) * KV_BYTES_A_TOKEN  # two full layers and two with a window
    assert (stage["state_bytes"], stage["kv_bytes"]) == (STATE_BYTES, kv_bytes)
    assert report["requests_that_fit"] == 70 * 10**9 // (STATE_BYTES + kv_bytes) == 423
    table = twinhull.text(*words)
    assert "28,753,920 (27.4 MiB)" in table
    assert table.endswith(": 423\n")


def test_no_requests_are_counted_without_the_memory_left(twinhull):
    assert twinhull.json("state", JET_2B)["requests_that_fit"] is None
    assert "pass --memory" in twinhull.text("state", JET_2B)


@pytest.mark.parametrize(
    ("size", "count"), [("80GiB", 80 * 2**30), ("1.5 gb", 1_500_000_000), (" 2TB", 2 * 10**12)]
)
def test_sizes(twinhull, size, count):
    assert twinhull.json("state", JET_2B, "--memory", size)["memory_bytes"] == count


@pytest.mark.parametrize(
    ("config", "engine", "state_bytes"),
    [
        (QWEN3_NEXT, "vllm", 39_518_208),  # vllm#55196
        (QWEN3_NEXT, "sglang", 77_266_944),
        ({"model_type": "falcon_h1"}, "vllm", 17_072_128),
        (NEMOTRON_H, "vllm", 61_440 + 4 * 2**20),
        (NEMOTRON_H | {"mamba_ssm_cache_dtype": "float16"}, "vllm", 61_440 + 2 * 2**20),  # 39032
        (NEMOTRON_H | {"mamba_ssm_cache_dtype": "float16"}, "sglang", 61_440 + 4 * 2**20),
    ],
)
def test_a_state_has_its_engines_dtype(twinhull, tmp_path, config, engine, state_bytes):
    [stage] = twinhull.json("state", save(tmp_path, config), "--engine", engine)["stages"]
    assert stage["state_bytes"] == state_bytes


@pytest.mark.parametrize(("engine", "spelling"), [("vllm", "fp8"), ("sglang", "fp8_e4m3")])
def test_an_fp8_cache_past_the_limit(twinhull, tmp_path, monkeypatch, engine, spelling):
    """inference-sim#1552. The default config stops at 32,768 tokens."""
    words = ("state", save(tmp_path, QWEN3_NEXT), "--engine", engine, "--context", 65536)
    refusal = twinhull.error(*words)
    assert "past the model's limit of 32,768" in refusal
    monkeypatch.setenv(re.search(r"(\w+)=1", refusal)[1], "1")
    [stage] = twinhull.json(*words, "--kv-cache-dtype", spelling)["stages"]
    assert stage["kv_bytes"] == 805_306_368


def test_auto_is_fp8_where_the_checkpoint_says_so(twinhull, tmp_path):
    scheme = {"dynamic": False, "num_bits": 8, "type": "float"}
    section = {"quant_method": "modelopt", "kv_cache_scheme": scheme}
    save(tmp_path, QWEN3_NEXT | {"quantization_config": section})
    [auto] = twinhull.json("state", tmp_path)["stages"]
    [named] = twinhull.json("state", tmp_path, "--kv-cache-dtype", "bfloat16")["stages"]
    assert 2 * auto["kv_bytes"] == named["kv_bytes"] == 805_306_368


@pytest.mark.parametrize(("kind", "limit"), [("linear", 4000), ("yarn", 1000)])
def test_the_limit_follows_the_ropes_scaling(twinhull, tmp_path, kind, limit):
    rope = {"rope_type": kind, "factor": 4, "original_max_position_embeddings": 250}
    save(tmp_path, QWEN3_NEXT | {"max_position_embeddings": 1000, "rope_scaling": rope})
    assert twinhull.json("state", tmp_path)["context"] == limit


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_inside_its_wrapper(twinhull, tmp_path, family):
    config = CONFIG_MAPPING[family](text_config={"mamba_ssm_dtype": "float32"})
    config.save_pretrained(tmp_path)
    report = twinhull.json("state", tmp_path, "--context", 9)
    assert report["dtypes"]["temporal"] == "float32"
    assert report["stages"][0]["total_bytes"] == request_memory(config, 9).total_bytes


@pytest.mark.parametrize(
    ("release", "flags", "a_token"),
    [
        ("DeepSeek-V3.2", (), 61 * (1152 + 132)),
        ("DeepSeek-V3.2", ("--tp=8", "--kv-cache-dtype=fp8_ds_mla"), 61 * (656 + 132)),
        ("GLM-5.2-FP8", (), 78 * 1152 + 21 * 132),  # the other layers share a top-k
        ("GLM-5.2-FP8", ("--engine=sglang", "--kv-cache-dtype=fp8_e4m3"), 78 * 656 + 21 * 132),
        ("GLM-5.2-NVFP4", (), 78 * 656 + 21 * 132),  # its quantization_config asks for fp8
        ("GLM-5.2-NVFP4", ("--kv-cache-dtype=bfloat16",), 78 * 1152 + 21 * 132),
    ],
)
def test_sparse_models_keep_latent_rows_and_index_keys(twinhull, release, flags, a_token):
    words = ("state", RELEASED / f"{release}.json", "--context", 1000, *flags)
    [stage] = twinhull.json(*words)["stages"]
    assert (stage["state_bytes"], stage["kv_bytes"]) == (0, 1000 * a_token)
    assert "latent rows in" in twinhull.text(*words)


def test_v4_keeps_windows_entries_and_its_compressors_states(twinhull):
    words = ("state", RELEASED.parent / "deepseek_v4/DeepSeek-V4-Flash.json", "--context", 1000)
    [stage] = twinhull.json(*words, "--kv-cache-dtype=fp8")["stages"]
    assert stage["kv_bytes"] == 43 * 128 * 584 + 21 * 250 * (584 + 132) + 20 * 7 * 584
    assert stage["state_bytes"] == 4 * (21 * 8 * (2048 + 512) + 20 * 128 * 1024)


def test_glm_53_keeps_states_rows_and_pooled_keys(twinhull, tmp_path):
    [stage] = twinhull.json("state", save(tmp_path, GLM_53), "--context=1000", "--tp=8")["stages"]
    assert stage["state_bytes"] == 34 * (3 * 24_576 * 2 + 64 * 128 * 128 * 4) // 8
    assert stage["kv_bytes"] == 11 * (1000 * 1024 + 250 * 132 + 2 * 4 * 128 * 2)


def test_a_stage_is_charged_for_its_own_layers_and_the_fullest_decides(twinhull):
    report = twinhull.json(
        "state", JET_2B, "--tp", 2, "--pp", 2, "--context", 100, "--memory=80GiB"
    )
    a_layer = STATE_BYTES // 24 // 2
    assert [stage["state_bytes"] for stage in report["stages"]] == [14 * a_layer, 10 * a_layer]
    assert [stage["kv_bytes"] for stage in report["stages"]] == [0, 400 * KV_BYTES_A_TOKEN // 2]
    assert report["requests_that_fit"] == 80 * 2**30 // (14 * a_layer)


@pytest.mark.parametrize(("engine", "starts"), [("vllm", [0, 9, 19]), ("sglang", [0, 9, 18])])
def test_uneven_stages_follow_the_engine(twinhull, engine, starts):
    report = twinhull.json("state", JET_2B, "--pp", 3, "--engine", engine)
    assert [stage["first_layer"] for stage in report["stages"]] == starts


def test_a_float32_checkpoint_is_served_in_16_bits_unless_asked(twinhull, tmp_path):
    folder = save(tmp_path, config_dict("2B") | {"torch_dtype": "float32"})
    assert twinhull.json("state", folder) == twinhull.json("state", JET_2B)
    [stage] = twinhull.json("state", folder, "--context", 1, "--dtype", "float32")["stages"]
    assert stage["kv_bytes"] == 2 * 4 * KV_BYTES_A_TOKEN


@pytest.mark.parametrize("family", [name for name in HYBRID_FAMILIES if name != "jet_nemotron"])
@pytest.mark.parametrize("spell", [None, str, float])
def test_each_family_as_transformers_saves_it(twinhull, tmp_path, family, spell):
    config = CONFIG_MAPPING[family]()
    config.save_pretrained(tmp_path)
    if spell:
        save(tmp_path, with_numbers_as(spell, json.loads((tmp_path / "config.json").read_text())))
    [stage] = twinhull.json("state", tmp_path, "--context", 999)["stages"]
    expected = request_memory(config, 999)
    assert (stage["state_bytes"], stage["kv_bytes"]) == (expected.state_bytes, expected.kv_bytes)


@each_resave
def test_configs_as_people_save_them(twinhull, tmp_path, resave):
    folder = save(tmp_path, resave(config_dict("4B")))
    assert twinhull.json("state", folder) == twinhull.json("state", DATA / "config-4B.json")


def test_a_wrappers_state_dtype_counts(twinhull, tmp_path):
    save(tmp_path, {"mamba_ssm_dtype": "bfloat16", "text_config": config_dict("2B")})
    [stage] = twinhull.json("state", tmp_path)["stages"]
    assert stage["state_bytes"] == STATE_BYTES - 24 * 12 * 256 * 96 * 2


def test_a_hub_name_whose_remote_code_never_runs(twinhull, hub_cache):
    snapshot = hub_snapshot(hub_cache, "owner/model")
    (snapshot / "configuration_jet_nemotron.py").write_text("raise SystemExit('remote code ran')")
    assert "configuration_jet_nemotron" in config_dict("2B")["auto_map"]["AutoConfig"]
    save(snapshot, config_dict("2B"))
    assert twinhull.json("state", "owner/model") == twinhull.json("state", JET_2B)
    assert "the hub gave no config" in twinhull.error("state", "owner/other")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b"", "not valid JSON"),
        (b'{\n"a": 1,}', "line 2"),
        (b"\xff\xd8\xff\xe0 a picture", "not valid JSON"),
        (b"[]", "must hold a JSON object"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        pytest.param(b" " * 10_000_000 + b"{}", "over 10 MB", id="large"),
        ({"model_type": "llama"}, "model_type must be one of deepseek_v32, "),
        ({"model_type": "qwen3_next", "num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"model_type": "qwen3_next", "hidden_size": "1,536"}, "hidden_size"),
        ({"model_type": "qwen3_next", "head_dim": 64.5}, "head_dim"),
        (QWEN3_NEXT | {"head_dim": 10**12}, "head_dim must be at most"),
        (QWEN3_NEXT | {"num_key_value_heads": True}, "num_key_value_heads"),
        (QWEN3_NEXT | {"rms_norm_eps": "small"}, "rms_norm_eps"),
        (QWEN3_NEXT | {"max_position_embeddings": 0}, "max_position_embeddings"),
        (QWEN3_NEXT | {"per_layer_config": {"3": {"head_dim": 8}}}, "per_layer_config"),
        (QWEN3_NEXT | {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "NVFP4"),
        (NEMOTRON_H | {"mamba_ssm_cache_dtype": "fp8"}, "mamba_ssm_cache_dtype"),
        ({"model_type": "lfm2", "hidden_size": 16}, "hidden_size must be at least 32"),
        (config_dict("2B") | {"num_hidden_layers": 27}, "layer_types has 28 entries"),
        (config_dict("2B") | {"head_dim": "wide"}, "head_dim"),
    ],
)
def test_a_bad_config_is_one_line_that_names_the_cause(twinhull, tmp_path, config, message):
    assert message in twinhull.error("state", save(tmp_path, config))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "{doctor,plan,state}"),
        (("state",), "MODEL"),
        (("state", DATA), "config.json: No such file"),
        (("state", "models/config.json"), "not a file, a folder or a hub name"),
        (("state", JET_2B, "--tp", 5), "does not divide among 5"),
        (("state", JET_2B, "--pp", 29), "exceeds num_hidden_layers"),
        (("state", JET_2B, "--context", 0), "--context: expected a whole number"),
        (("state", JET_2B, "--memory", 80), "such as 80GiB"),
        (("state", JET_2B, "--memory", "1,5GB"), "such as 80GiB"),
        (("state", JET_2B, "--memory", "9" * 400 + "GB"), "such as 80GiB"),
        (("state", RELEASED / "GLM-5.2-FP8.json", "--kv-cache-dtype=fp8_e5m2"), "fp8_ds_mla"),
        (("state", JET_2B, "--context", 131_073), "past the model's limit of 131,072"),
        (("state", JET_2B, "--engine", "sglang", "--kv-cache-dtype", "fp8"), "auto, fp8_e4m3"),
    ],
)
def test_bad_arguments_are_one_line(twinhull, words, message):
    assert message in twinhull.error(*words)


def run_and_list_imports(*words):
    command = [sys.executable, "-X", "importtime", "-m", "twinhull", *words]
    run = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "argparse" in imported
    return run, imported


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("num_labels", 1_000_000_000),
        pytest.param("hybrid_override_pattern", "M" * 4_000_000, id="pattern"),
        ("hidden_size", 4),
        pytest.param("hidden_size", 10**400, id="hidden_size-huge"),
        pytest.param("mamba_head_dim", 10**400, id="mamba_head_dim-huge"),
    ],
)
def test_an_absurd_config_is_refused_before_any_slow_import(tmp_path, field, value):
    run, imported = run_and_list_imports("state", save(tmp_path, NEMOTRON_H | {field: value}))
    assert run.returncode == 2
    assert f"config.json: {field} must be" in run.stderr.splitlines()[-1]
    assert not imported & {"torch", "transformers"}


def test_help_imports_nothing_heavy():
    run, imported = run_and_list_imports("state", "--help")
    assert "--memory SIZE" in run.stdout
    assert not imported & {"torch", "transformers", "rich", "pydantic"}
