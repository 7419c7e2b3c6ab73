"""`pytest --gpu` picks the GPU's tests and fails on a skip, here with the GPU mocked."""

import pytest
import torch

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
