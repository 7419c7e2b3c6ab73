"""`pytest --gpu` picks the GPU's tests and fails on a skip, here with the GPU mocked."""

import subprocess
import sys

import pytest
import torch

from testbed import older_gpu
from testbed.loopback import child_environment
from tests.support import gpu_run

TESTS = """
import pytest

@pytest.fixture
def device(): ...

def test_for_the_cpu_alone(): assert False
def test_on_any_device(device): ...
def test_for_hopper(device): pytest.skip("needs sm90")
def test_with_a_rival(device): pytest.importorskip("absent_rival")
"""


@pytest.mark.parametrize(("capability", "skipped"), [((9, 0), 0), ((8, 0), 1)])
def test_only_the_hardware_excuses_a_skip(pytester, monkeypatch, capability, skipped):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_inprocess("--gpu", plugins=[gpu_run])
    result.assert_outcomes(passed=1, failed=2 - skipped, skipped=skipped, deselected=1)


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
