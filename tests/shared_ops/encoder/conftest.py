import sys

import pytest

from tests.support.npu_stand_in import StandIn


@pytest.fixture
def npu(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in)
    return stand_in
