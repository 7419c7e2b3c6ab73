"""The doctor's verdicts. tests/test_packaging.py runs it beside a real engine."""

import re

import pytest
import torch

import shared_ops
from shared_ops.runtime.dispatch import all_operators
from shared_ops.runtime.settings import SETTINGS
from twinhull import doctor, engines
from twinhull.self_check import _CHECKS

VLLM = {
    "engine": "vllm",
    "version": "0.35.0",
    "supported": True,
    "platform": "CudaPlatform",
    "platform_reason": "vLLM found [cuda]",
    "registrations": {"sparse_mla": None, "encoder_attention": "it is switched off"},
    "problems": [],
}


@pytest.fixture
def engine_reports(monkeypatch):
    reports = []
    monkeypatch.setattr(doctor, "engine_reports", lambda: reports)
    return reports


def test_a_healthy_host(twinhull, engine_reports, device, monkeypatch):
    monkeypatch.setenv("TWINHULL_ENCODER_ATTENTION", "off")
    monkeypatch.setenv("VLLM_API_KEY", "a secret")
    report = twinhull.json("doctor")
    assert (report["device"], report["problems"]) == (str(device), [])
    assert report["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert report["settings"]["TWINHULL_ENCODER_ATTENTION"] == "off"
    assert "a secret" not in str(report)
    assert {check["passed"] for check in report["self_check"]} == {True}
    assert {check["checked"] for check in report["self_check"]} == {device.type != "cpu"}
    for row, operator in zip(report["operators"], all_operators(), strict=True):
        if "triton" in operator.backends:  # which any GPU runs
            assert (row["backend"] == "reference") == (device.type == "cpu")
        assert {row["backend"], *row["others"]} == set(operator.backends)
        assert all(row["others"].values())


def test_a_feature_that_declined_is_shown_but_is_no_problem(twinhull, engine_reports):
    engine_reports.append(VLLM)
    text = twinhull.text("doctor")
    assert "CudaPlatform (vLLM found [cuda])" in text
    assert "not registered: it is switched off" in text
    assert text.endswith("No problems found.\n")


def test_an_engine_that_runs_without_the_plugin_is_a_problem(twinhull, engine_reports):
    engine_reports.append(VLLM | {"registrations": {"plugin": "VLLM_PLUGINS leaves it out"}})
    text = twinhull.text("doctor", status=1)
    problem, next_step = text.splitlines()[-2:]
    assert problem == "Problem: vllm runs without twinhull: VLLM_PLUGINS leaves it out"
    assert "include twinhull in VLLM_PLUGINS" in next_step


def test_a_plugins_own_problems_are_printed_once(twinhull, engine_reports):
    """vllm#48277"""
    broken = {"problem": "the platform plugin 'acme' failed: OSError", "next_step": "Repair it"}
    engine_reports.extend([VLLM | {"problems": [broken]}] * 2)
    assert twinhull.json("doctor", status=1)["problems"] == [broken]
    assert twinhull.text("doctor", status=1).endswith("OSError\n  Next step: Repair it\n")


@pytest.mark.parametrize("variable", SETTINGS)
def test_a_bad_setting_is_a_problem_with_no_engine(twinhull, engine_reports, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    [problem] = twinhull.json("doctor", status=1)["problems"]
    assert f"{variable} must be one of {SETTINGS[variable][0]}, " in problem["problem"]
    assert "Nothing was checked" in twinhull.text("doctor", status=1)


def test_a_misspelt_variable_and_a_usage_folder_in_a_file(twinhull, engine_reports, monkeypatch):
    monkeypatch.setenv("TWINHULL_BACKENDS", "triton")
    monkeypatch.setenv("TWINHULL_USAGE_DIR", f"{__file__}/usage")
    misspelt, folder = twinhull.json("doctor", status=1)["problems"]
    assert misspelt["next_step"] == "Rename it to TWINHULL_BACKEND"
    assert "TWINHULL_USAGE_DIR" in folder["problem"]


def test_the_reference_against_itself_checks_nothing(
    twinhull, engine_reports, monkeypatch, tmp_path
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setenv("TWINHULL_USAGE_DIR", str(tmp_path))
    text = twinhull.text("doctor")
    assert (text.count("not checked"), text.count("Nothing was checked")) == (len(_CHECKS), 1)
    assert list(tmp_path.iterdir()) == [], "the doctor's runs would pass for a server's"


def test_a_kernel_that_ran_counts_as_checked(twinhull, engine_reports, monkeypatch, device):
    attend = shared_ops.encoder_attention

    def on_triton(q, *args):  # in float16, because the interpreter has no bfloat16
        if q.dtype == torch.float32:
            return attend(q, *args)
        return attend(q.half(), *(x.half() for x in args[:2]), args[2], backend="triton")

    monkeypatch.setattr(shared_ops, "encoder_attention", on_triton)
    text = twinhull.text("doctor")
    assert re.search(r"encoder attention +ok +relative error .*, on triton", text)
    assert "Nothing was checked" not in text


def test_a_wrong_and_a_failing_kernel_are_problems(twinhull, engine_reports, monkeypatch):
    attend = shared_ops.encoder_attention

    def wrong_in_16_bits(q, *args):
        return attend(q, *args, scale=None if q.dtype == torch.float32 else 128**-0.5)

    def fail(*args, **kwargs):
        raise RuntimeError("out of shared memory")

    monkeypatch.setattr(shared_ops, "encoder_attention", wrong_in_16_bits)
    monkeypatch.setattr(shared_ops, "indexer_topk", fail)
    failed, wrong = twinhull.json("doctor", status=1)["problems"]
    assert "indexer failed: RuntimeError: out of shared memory" in failed["problem"]
    assert "encoder attention failed: relative error" in wrong["problem"]
    assert "TWINHULL_BACKEND" in wrong["next_step"]


def test_an_engine_that_crashes_on_import(twinhull, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("raise OSError('libcudart.so.13 is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(engines, "find_spec", lambda engine: engine == "vllm")
    text = twinhull.text("doctor", status=1)
    assert "Problem: vllm could not be loaded: OSError: libcudart.so.13 is missing" in text
