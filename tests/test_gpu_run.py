"""`pytest --gpu` picks the GPU's tests and fails on a skip, here with the GPU mocked."""

import gc
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from testbed import older_gpu
from testbed.loopback import child_environment
from tests.support import gpu_plan, gpu_run

H100 = SimpleNamespace(total_memory=80 << 30)
TESTS = """
import pytest

@pytest.fixture
def device(): ...

def test_for_the_cpu_alone(): assert False
def test_on_any_device(device): ...
def test_for_hopper(device): pytest.skip("needs sm90")
def test_with_a_rival(device): pytest.importorskip("absent_rival")
"""


@pytest.fixture
def run_on(pytester, monkeypatch):
    def run(capability, *flags):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: H100)
        monkeypatch.setattr(gc, "freeze", lambda: None)
        pytester.makepyfile(TESTS)
        with patch.dict(os.environ):
            return pytester.runpytest_inprocess("--gpu", *flags, plugins=[gpu_run])

    return run


@pytest.mark.parametrize(("capability", "skipped"), [((9, 0), 0), ((8, 0), 1)])
def test_only_the_hardware_excuses_a_skip(run_on, capability, skipped):
    result = run_on(capability)
    result.assert_outcomes(passed=1, failed=2 - skipped, skipped=skipped, deselected=1)


@pytest.mark.parametrize(
    ("capability", "arch", "outcome"),
    [((9, 0), 80, "passed"), ((9, 0), 90, "errors"), ((8, 9), 89, "skipped")],
)
def test_an_a100s_tests_run_only_as_one(run_on, monkeypatch, capability, arch, outcome):
    monkeypatch.setattr(gpu_plan, "AS_AN_A100", ["test_on_any_device"])
    monkeypatch.setattr(gpu_run, "gpu_of", lambda device: SimpleNamespace(arch=arch))
    run_on(capability, "--as-a100").assert_outcomes(**{outcome: 1}, deselected=3)


@pytest.mark.exhaustive
def test_the_plan_names_operator_tests_that_exist():
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "tests/shared_ops"]
    collected = subprocess.check_output(command, text=True)
    patterns = *gpu_plan.AS_AN_A100, *gpu_plan.CLAIMS_GIB
    assert [pattern for pattern in patterns if not re.search(pattern, collected)] == []


POSING = """
import types, torch
from triton.compiler import compiler
from shared_ops.runtime.devices import gpu_of

hopper = {"major": 9, "minor": 0, "multi_processor_count": 132}
torch.cuda._lazy_init, torch.cuda.device_count = lambda: None, lambda: 1
torch.cuda._get_device_properties = lambda index: types.SimpleNamespace(**hopper)
gpu = gpu_of(torch.device("cuda", 0))
print(torch.cuda.get_device_capability(0), *gpu, compiler.max_shared_mem(0))
"""


def test_a_child_poses_as_an_older_gpu():
    command = [sys.executable, "-c", POSING]
    said = subprocess.check_output(command, env=child_environment(**older_gpu.variables(86)))
    assert said.decode().strip() == "(8, 6) 86 132 101376 101376"
