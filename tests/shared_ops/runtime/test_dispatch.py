"""Choosing a backend, and saying why not."""

from unittest.mock import MagicMock

import pytest
import torch

from shared_ops.runtime import devices, dispatch
from shared_ops.runtime.dispatch import (
    Backend,
    Operator,
    hopper_backend,
    reference_backend,
    triton_backend,
)
from shared_ops.runtime.log import warn_once
from shared_ops.runtime.usage import USAGE_DIR_VARIABLE, read_usage
from tests.support.ahead_of_time import GPUS

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(dispatch, "_operators", {})
    warn_once.cache_clear()


@pytest.fixture
def operator(request):
    def refusal(device, dtype, size=0):
        return "too large" if size > 8 else None

    fast = Backend("fast", "torch:sin", refusal)
    return Operator(request.node.name, fast, reference_backend("torch:cos"))


def test_the_fastest_willing_backend_runs(operator, caplog):
    assert operator.select(None, CPU, torch.float32, size=8)(torch.zeros(())) == 0
    assert not caplog.records
    assert operator.select(None, CPU, torch.float32, size=9)(torch.zeros(())) == 1
    assert "slow reference backend (fast: too large)" in caplog.text


def test_a_named_backend_never_falls_back(operator):
    with pytest.raises(ValueError, match=r"'fast' cannot run .*: too large"):
        operator.select("fast", CPU, torch.float32, size=9)


@pytest.mark.parametrize("name", ["Fast", "", 3, ["fast"]], ids=str)
def test_an_unknown_backend_is_refused(operator, name):
    with pytest.raises(ValueError, match="backend must be one of fast, reference"):
        operator.select(name, CPU, torch.float32)


def test_usage_is_noted(operator, monkeypatch, tmp_path):
    monkeypatch.setenv(USAGE_DIR_VARIABLE, str(tmp_path / "new"))
    operator.select("reference", CPU, torch.float32)
    assert read_usage(tmp_path / "new") == {(operator.name, "reference")}


@pytest.mark.parametrize(
    ("arch", "release", "chosen", "warnings"),
    [(90, (3, 8), "hopper", 0), (90, (3, 10), "triton", 1), (80, (3, 10), "triton", 0)],
)
def test_an_unknown_triton_gets_the_portable_kernel(
    monkeypatch, caplog, arch, release, chosen, warnings
):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(devices, "_probe", lambda device: GPUS[arch])
    monkeypatch.setattr(devices, "triton_version", lambda: release)
    operator = Operator("op", hopper_backend("torch:sin"), triton_backend("torch:cos"))
    for dtype in dispatch.HALF_DTYPES:
        assert operator.choose(None, GPU, dtype).name == chosen
    assert len(caplog.records) == caplog.text.count("3.10 is installed") == warnings


@pytest.mark.parametrize(
    ("setting", "chosen"), [("auto", "hopper"), (" Triton", "triton"), ("reference", "reference")]
)
def test_the_user_can_rule_out_faster_backends(monkeypatch, caplog, setting, chosen):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TWINHULL_BACKEND", setting)
    monkeypatch.setattr(devices, "_probe", lambda device: GPUS[90])
    backends = (make("torch:sin") for make in (hopper_backend, triton_backend, reference_backend))
    operator = Operator("op", *backends)
    assert operator.choose(None, GPU, torch.float16).name == chosen
    assert operator.choose("hopper", GPU, torch.float16).name == "hopper"
    assert (dispatch.kernel_refusal(GPU) is None) == (chosen != "reference")
    assert not caplog.records


def test_a_mistyped_backend_setting_is_refused(operator, monkeypatch):
    monkeypatch.setenv("TWINHULL_BACKEND", "hopper")
    with pytest.raises(ValueError, match="TWINHULL_BACKEND must be one of auto, triton, reference"):
        operator.select(None, CPU, torch.float32)


@pytest.mark.parametrize("current", [0, 1])
def test_a_kernel_switches_gpu_only_if_it_must(monkeypatch, current):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device", switch := MagicMock())
    assert Operator("op", Backend("triton", "math:sqrt")).select(None, GPU, torch.float16)(4) == 2
    assert [call.args for call in switch.call_args_list] == [(GPU,)] * current
    assert switch.return_value.__enter__.call_count == current


def test_rocm_gets_no_kernels(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert dispatch.kernel_refusal(GPU) == "it needs an NVIDIA GPU"
