import json
import subprocess
import sys

import pytest
from huggingface_hub import constants
from transformers import CONFIG_MAPPING

from shared_ops.hybrid import HYBRID_FAMILIES, request_memory
from testbed.cases.jet_nemotron import DATA, config_dict

JET_2B = DATA / "config-2B.json"
STATE_BYTES = 28_753_920
KV_BYTES_A_TOKEN = 2 * 2 * 128 * 2  # K and V, heads, head size, bytes


def save(folder, config):
    (folder / "config.json").write_bytes(config if isinstance(config, bytes) else dumps(config))
    return folder


def dumps(config, encoding="utf-8"):
    return json.dumps(config, indent=1).encode(encoding)


def with_numbers_as(spell, config):
    return json.loads(json.dumps(config), parse_int=spell, parse_float=lambda x: spell(float(x)))


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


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


def test_a_stage_is_charged_for_its_own_layers_and_the_fullest_decides(twinhull):
    report = twinhull.json("state", JET_2B, "--tp", 2, "--pp", 2, "--context", 100)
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


@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda c: dumps(c, "utf-8-sig").replace(b"\n", b"\r\n"), id="BOM and CRLF"),
        pytest.param(lambda c: dumps(c, "utf-16"), id="UTF-16"),
        pytest.param(lambda c: with_numbers_as(str, c), id="quoted numbers"),
        pytest.param(lambda c: with_numbers_as(float, c), id="whole floats"),
        pytest.param(lambda c: c | {"tie_word_embeddings": "True"}, id="quoted boolean"),
        pytest.param(lambda c: {"model_type": "wrapper", "text_config": c}, id="nested"),
    ],
)
def test_configs_as_people_save_them(twinhull, tmp_path, resave):
    folder = save(tmp_path, resave(config_dict("4B")))
    assert twinhull.json("state", folder) == twinhull.json("state", DATA / "config-4B.json")


def test_a_wrappers_state_dtype_counts(twinhull, tmp_path):
    save(tmp_path, {"mamba_ssm_dtype": "bfloat16", "text_config": config_dict("2B")})
    [stage] = twinhull.json("state", tmp_path)["stages"]
    assert stage["state_bytes"] == STATE_BYTES - 24 * 12 * 256 * 96 * 2


def test_a_hub_name_whose_remote_code_never_runs(twinhull, hub_cache):
    repository, commit = hub_cache / "models--owner--model", "0" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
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
        ({"model_type": "llama"}, "model_type must be one of jet_nemotron, "),
        ({"model_type": "qwen3_next", "num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"model_type": "qwen3_next", "hidden_size": "1,536"}, "hidden_size"),
        ({"model_type": "qwen3_next", "head_dim": 64.5}, "head_dim"),
        (config_dict("2B") | {"num_hidden_layers": 27}, "layer_types has 28 entries"),
        (config_dict("2B") | {"head_dim": "wide"}, "head_dim"),
    ],
)
def test_a_bad_config_is_one_line_that_names_the_cause(twinhull, tmp_path, config, message):
    assert message in twinhull.error("state", save(tmp_path, config))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "{doctor,state}"),
        (("state",), "MODEL"),
        (("state", DATA), "config.json: No such file"),
        (("state", "models/config.json"), "not a file, a folder or a hub name"),
        (("state", JET_2B, "--tp", 5), "does not divide among 5"),
        (("state", JET_2B, "--pp", 29), "exceeds num_hidden_layers"),
        (("state", JET_2B, "--context", 0), "--context: expected a whole number"),
        (("state", JET_2B, "--memory", 80), "such as 80GiB"),
        (("state", JET_2B, "--memory", "80G"), "such as 80GiB"),
    ],
)
def test_bad_arguments_are_one_line(twinhull, words, message):
    assert message in twinhull.error(*words)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "twinhull", "state", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--memory SIZE" in run.stdout
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "rich"}
