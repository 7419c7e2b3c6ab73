"""The doctor's verdicts. tests/test_packaging.py runs it beside a real engine."""

import pytest
import torch

import shared_ops
from shared_ops.runtime.dispatch import all_operators
from twinhull import doctor, engines

VLLM = {
    "engine": "vllm",
    "version": "0.35.0",
    "supported": True,
    "platform": "CudaPlatform",
    "platform_reason": "vLLM found [cuda]",
    "registrations": {"sparse_mla": None, "encoder_attention": "it is switched off"},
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
    assert [check["passed"] for check in report["self_check"]] == [True] * 5
    for row, operator in zip(report["operators"], all_operators(), strict=True):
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
    assert "Problem: vllm runs without twinhull: VLLM_PLUGINS leaves it out" in text


def test_a_wrong_and_a_failing_kernel_are_problems(twinhull, engine_reports, monkeypatch):
    attend = shared_ops.encoder_attention

    def wrong_in_16_bits(q, *args):
        return attend(q, *args, scale=None if q.dtype == torch.float32 else 128**-0.5)

    def fail(*args, **kwargs):
        raise RuntimeError("out of shared memory")

    monkeypatch.setattr(shared_ops, "encoder_attention", wrong_in_16_bits)
    monkeypatch.setattr(shared_ops, "indexer_topk", fail)
    failed, wrong = twinhull.json("doctor", status=1)["problems"]
    assert "indexer failed: RuntimeError: out of shared memory" in failed
    assert "encoder attention failed: relative error" in wrong


def test_an_engine_that_crashes_on_import(twinhull, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("raise OSError('libcudart.so.13 is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(engines, "find_spec", lambda engine: engine == "vllm")
    text = twinhull.text("doctor", status=1)
    assert "Problem: vllm could not be loaded: OSError: libcudart.so.13 is missing" in text
