"""`twinhull plan`. The plugins' test_plan.py files hold it to the real engines."""

import json
import re
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from testbed.cases.jet_nemotron import config_dict
from tests.support.plans import mocked_cuda, shell_words
from tests.twinhull.configs import GLM_53, JET_2B, RELEASED, each_resave, hub_snapshot, save

V32, GLM_FP8, GLM_NVFP4 = (
    RELEASED / f"{name}.json" for name in ("DeepSeek-V3.2", "GLM-5.2-FP8", "GLM-5.2-NVFP4")
)
V4, V4_FP8, V4_PRO = (
    RELEASED.parent / f"deepseek_v4/DeepSeek-V4-{name}.json"
    for name in ("Flash", "Flash-FP8", "Pro")
)
H200S = ("--gpu", "H200", "--gpus", 8)
GIB = 2**30


def fields(path):
    return json.loads(path.read_text())


def splits(report):
    return [(x["tp"], x["pp"], x["kv_format"]) for x in report["layouts"] if x["cp"] == 1]


def test_deepseek_on_eight_h200s(twinhull):
    report = twinhull.json("plan", V32, *H200S)
    assert splits(report)[:3] == [(8, 1, "plain"), (8, 1, "fp8_ds_mla"), (4, 2, "plain")]
    plain, fp8 = report["layouts"][:2]
    [stage] = plain["stages"]
    assert 80 * GIB < stage["weight_bytes"] < 82 * GIB
    assert stage["cache_bytes_per_token"] == 61 * (1152 + 132)
    assert plain["requests_that_fit"] == plain["cache_bytes"] // (163_840 * 61 * 1284)
    assert fp8["requests_that_fit"] > plain["requests_that_fit"] > 0
    assert plain["commands"][0] in twinhull.text("plan", V32, *H200S).splitlines()


def test_deepseek_is_refused_on_eight_a100s_and_planned_on_sixteen(twinhull):
    words = ("plan", V32, "--gpu", "A100-80GB", "--gpus")
    refusal = twinhull.json(*words, 8, status=1)
    assert (refusal["layouts"], refusal["longest_context"]) == ([], None)
    assert re.search(r"lacks [\d.]+ GiB.*\n.*Use \d+ such GPUs", twinhull.text(*words, 8, status=1))
    assert twinhull.json(*words, refusal["fewest_gpus"])["layouts"]
    twinhull.json(*words, refusal["fewest_gpus"] - 1, status=1)

    best = twinhull.json(*words, 16)["layouts"][0]
    assert (best["tp"], best["pp"], best["nodes"], len(best["commands"])) == (8, 2, 2, 2)


@pytest.mark.parametrize(("engine", "key_ranks"), [("vllm", 8), ("sglang", 1)])
def test_context_parallelism_shares_out_the_cache(twinhull, engine, key_ranks):
    whole, _, shared, _ = twinhull.json("plan", V32, *H200S, "--engine", engine)["layouts"][:4]
    assert (shared["tp"], shared["cp"], shared["weight_bytes"]) == (8, 8, whole["weight_bytes"])
    assert shared["stages"][0]["cache_bytes_per_token"] == 61 * (1152 / 8 + 132 / key_ranks)


def test_v4_flash_fits_four_a100s_by_its_four_bit_experts(twinhull):
    a100s = ("--gpu", "A100-80GB", "--gpus", 4)
    report = twinhull.json("plan", V4, *a100s)
    assert report["weight_format"] == "block-fp8 and mxfp4"
    experts = 43 * 256 * 3 * 2048 * 4096 * 17 / 32 / 4
    assert experts < report["layouts"][0]["weight_bytes"] < 1.1 * experts
    [stage] = report["layouts"][0]["stages"]
    assert stage["cache_bytes_per_token"] == 21 * (1024 + 132) / 4 + 20 * 1024 / 128
    assert twinhull.json("plan", V4_FP8, *a100s, status=1)["fewest_gpus"] > 4


def test_v4s_ranks_divide_its_output_groups_and_its_blocks(twinhull):
    for model in (V4, V4_PRO):
        report = twinhull.json("plan", model, "--gpu", "H200", "--gpus", 16)
        assert max(tp for tp, _, _ in splits(report)) == 8


def test_each_of_glm_53s_stages_has_both_kinds_of_layer(twinhull, tmp_path):
    report = twinhull.json("plan", save(tmp_path, GLM_53), "--gpu", "H200", "--gpus", 16)
    assert {pp for _, pp, _ in splits(report)} == {1, 2, 4, 8}
    assert report["layouts"][0]["commands"][0].endswith("--language-model-only")


def test_the_shortfall_is_exactly_what_is_missing(twinhull):
    words = ("plan", V32, "--gpu", "H200", "--gpus", 8, "--gpu-memory")
    missing = twinhull.json(*words, 90 * GIB, status=1)["shortfall_bytes"]
    assert twinhull.json(*words, 90 * GIB + missing)["layouts"][0]["requests_that_fit"] == 1
    assert twinhull.json(*words, 90 * GIB + missing - 1, status=1)["shortfall_bytes"] == 1


def test_where_only_the_context_is_too_long_it_names_one_that_fits(twinhull):
    words = ("plan", JET_2B, "--gpu-memory", "8.45GiB")
    longest = twinhull.json(*words, status=1)["longest_context"]
    assert f"--context {longest}" in twinhull.text(*words, status=1)
    assert twinhull.json(*words, "--context", longest)["layouts"]
    twinhull.json(*words, "--context", longest + 1, status=1)


def test_each_weight_format_takes_its_share_of_sixteen_bits(twinhull, tmp_path):
    def weights(model, gpu="sm90"):
        report = twinhull.json("plan", model, "--gpu", gpu, "--gpu-memory", "9TB")
        return report["layouts"][0]["weight_bytes"]

    whole = weights(save(tmp_path, fields(GLM_FP8) | {"quantization_config": None}))
    routed = 75 * 256 * 3 * 2048 * 6144  # values in the routed experts, all that NVFP4 covers
    assert weights(GLM_NVFP4) == whole - routed * (2 - 9 / 16)
    tables, absorbed = 2 * 154_880 * 6144, 78 * 64 * 448 * 512  # values that stay in 16 bits
    assert weights(GLM_FP8) == pytest.approx(whole / 2 + tables + 2 * absorbed, rel=1e-3)
    assert weights(GLM_FP8, "sm80") / weights(GLM_FP8) == pytest.approx(1 + 2 / 128, abs=1e-3)


def test_modules_left_out_of_fp8_stay_in_sixteen_bits(twinhull, tmp_path):
    config = fields(V32)
    config["quantization_config"]["modules_to_not_convert"] = ["model.layers.1.mlp"]
    left_out, whole = (
        twinhull.json("plan", model, *H200S)["layouts"][0]["weight_bytes"]
        for model in (save(tmp_path, config), V32)
    )
    assert left_out - whole == pytest.approx(3 * 7168 * 18432 / 8, rel=1e-3)  # not layers 10 to 19


def test_no_layout_cuts_a_quantised_block(twinhull):
    report = twinhull.json("plan", V32, "--gpu", "H100", "--gpus", 32)
    assert {tp for tp, _, _ in splits(report)} == {1, 2, 4, 8, 16}
    assert splits(report)[0] == (8, 4, "plain"), "all-reduces should stay within a node"


def test_what_a_card_cannot_run(twinhull):
    words = ("plan", V32, "--gpus", 24, "--engine", "sglang", "--gpu")
    assert twinhull.json(*words, "A100-80GB")["layouts"]
    for name in ("sm75", "Tesla V100-SXM2-32GB"):
        assert "sm80 or newer" in twinhull.text(*words, name, "--gpu-memory=99GB", status=1)


def test_gpus_that_no_layout_can_use_are_left_over(twinhull):
    words = ("plan", JET_2B, "--engine", "sglang", *H200S)
    assert splits(twinhull.json(*words)) == [(4, 1, "plain")]
    assert "These use 4 GPUs" in twinhull.text(*words)


def test_flags_override_an_auto_that_means_something_else(twinhull, tmp_path):
    [command] = twinhull.json("plan", GLM_NVFP4, *H200S, "--context=999")["layouts"][0]["commands"]
    assert "--kv-cache-dtype bfloat16" in command
    save(tmp_path, config_dict("2B") | {"torch_dtype": "float32"})
    assert "--dtype bfloat16" in twinhull.text("plan", tmp_path, "--gpu=L4", "--engine=sglang")


@pytest.mark.parametrize("name", ["a100-80gb", "A100 80GB", "NVIDIA A100_80gb"])
def test_a_cards_name_in_any_spelling(twinhull, name):
    assert twinhull.json("plan", JET_2B, "--gpu", name)["gpu"] == "A100-80GB"


def test_this_machines_cards(twinhull, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with mocked_cuda("H200"):
        assert (
            twinhull.json("plan", V32)["layouts"] == twinhull.json("plan", V32, *H200S)["layouts"]
        )
        torch.cuda.get_device_properties.side_effect = lambda index: SimpleNamespace(
            name=f"card {index % 2}", major=9, minor=0, total_memory=GIB
        )
        assert "card 0 and card 1" in twinhull.error("plan", V32)
        torch.cuda.is_available.return_value = False
        assert "pass --gpu" in twinhull.error("plan", V32)


@pytest.mark.parametrize("name", ["my model's $(id) `id`; *", "-rf", "modèle\n2"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_folders_name_reaches_the_engine_whole(twinhull, tmp_path, monkeypatch, engine, name):
    monkeypatch.chdir(tmp_path)
    Path(name).mkdir()
    save(Path(name), config_dict("2B"))
    for model in (f"./{name}", f"./{name}/config.json"):
        report = twinhull.json("plan", model, "--gpu=L4", "--engine", engine)
        word = shell_words(*report["layouts"][0]["commands"])[2 + (engine == "sglang")]
        assert Path(word).samefile(name)
        assert not word.startswith("-")


def test_a_loose_file_leaves_the_model_to_the_shell(twinhull):
    [command] = twinhull.json("plan", JET_2B, "--gpu=L4")["layouts"][0]["commands"]
    assert shell_words(command, MODEL="a b")[2] == "a b"
    with pytest.raises(subprocess.CalledProcessError):
        shell_words(command)
    assert "Set MODEL to" in twinhull.text("plan", JET_2B, "--gpu=L4")


@each_resave
@pytest.mark.parametrize("model", [GLM_NVFP4, V4], ids=lambda path: path.stem)
def test_configs_as_people_save_them(twinhull, tmp_path, resave, model):
    config = fields(model) | {"n_routed_experts": 16, "num_experts": 16}
    clean = twinhull.json("plan", save(tmp_path, config), *H200S)
    assert twinhull.json("plan", save(tmp_path, resave(config)), *H200S) == clean


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["DeepseekV32ForTokenClassification"]}, "not DeepseekV32ForToken"),
        ({"kv_lora_rank": 256}, "kv_lora_rank=256"),
        ({"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method=awq"),
        ({"quantization_config": "fp8"}, "quantization_config must be an object"),
        ({"n_routed_experts": 2**30}, "n_routed_experts"),
        ({"vocab_size": 0}, "embed_tokens"),
        ({"moe_intermediate_size": -8}, "gate_proj"),
        ({"v_head_dim": 10**15}, "kv_b_proj"),
        ({"num_attention_heads": 0, "num_key_value_heads": 0}, "q_b_proj"),
        ({"index_topk_freq": "often"}, "index_topk_freq"),
    ],
)
def test_a_config_that_cannot_be_planned_is_one_line(twinhull, tmp_path, changes, message):
    assert message in twinhull.error("plan", save(tmp_path, fields(V32) | changes), *H200S)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (fields(V4) | {"vision_n_layers": 32}, "vision_n_layers"),
        (fields(V4) | {"compress_ratios": [4] * 10**5}, "compress_ratios"),
        (fields(V4) | {"compress_ratios": [2] * 44}, "compress_ratios"),
        (fields(V4) | {"head_dim": 0}, "head_dim=0"),
        (fields(V4) | {"num_hash_layers": 10**12}, "num_hash_layers"),
        (fields(V4) | {"o_lora_rank": 10**12}, "wo_a"),
        (GLM_53 | {"text_config": {}}, "index_kpool=16"),
        (GLM_53 | {"vision_config": {"depth": 10**9}}, "vision_config.depth"),
        (GLM_53 | {"vision_config": 7}, "vision_config must be an object"),
    ],
)
def test_so_is_one_of_the_newer_families(twinhull, tmp_path, config, message):
    assert message in twinhull.error("plan", save(tmp_path, config), *H200S)


def test_a_fault_that_every_layout_shares_is_named(twinhull, tmp_path):
    save(tmp_path, config_dict("2B") | {"head_dim": 2**20 + 2})
    assert "head_dim must be at most" in twinhull.error("plan", tmp_path, *H200S)


def test_no_plain_cache_is_promised_where_no_flag_gives_one(twinhull, tmp_path):
    save(tmp_path, fields(GLM_NVFP4) | {"dtype": "float16"})
    report = twinhull.json("plan", tmp_path, *H200S, "--engine=sglang")
    assert {kv_format for _, _, kv_format in splits(report)} == {"fp8_ds_mla"}


def test_a_model_that_only_the_engines_serve(twinhull, tmp_path):
    save(tmp_path, {"model_type": "qwen3_next"})
    assert "`twinhull state` sizes" in twinhull.error("plan", tmp_path, *H200S)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--gpu", "A100"), "A100-40GB, A100-80GB"),
        (("--gpu", "H200", "--gpus", 257), "at most 256"),
        (("--gpu", "H200", "--context", 163_841), "limit of 163,840"),
        (("--gpu-memory", 80), "such as 80GiB"),
    ],
)
def test_bad_arguments_are_one_line(twinhull, words, message):
    assert message in twinhull.error("plan", V32, *words)


@pytest.mark.parametrize("page", ["README.md", "docs/cli.md"])
def test_the_manuals_recipes_are_what_it_prints(twinhull, hub_cache, page):
    """Below each `twinhull plan` line in a code block come lines of its output, in their order."""
    save(hub_snapshot(hub_cache, "deepseek-ai/DeepSeek-V3.2"), fields(V32))
    save(hub_snapshot(hub_cache, "deepseek-ai/DeepSeek-V4-Flash"), fields(V4))
    text = (Path(__file__).parents[2] / page).read_text("utf-8")
    recipes = re.findall(
        r"^(?:[$#] )?twinhull (plan deepseek.*)\n((?:[^`\n].*\n)+)", text, re.MULTILINE
    )
    assert recipes
    for command, shown in recipes:
        printed = map(str.rstrip, twinhull.text(*shlex.split(command, comments=True)).splitlines())
        for line in shown.replace(" \\\n   ", "").splitlines():
            assert line == "..." or line in printed, f"`twinhull {command}` does not print: {line}"
