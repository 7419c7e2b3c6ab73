import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from shared_ops import encoder_attention
from shared_ops.encoder.backends import ENCODER_ATTENTION
from tests.shared_ops.encoder.problems import assert_attends
from tests.support.npu_stand_in import StandIn


@pytest.fixture
def npu(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in)
    return stand_in


@pytest.fixture(params=ENCODER_ATTENTION.backends)
def backend(request, device, npu):
    name = request.param
    on_stand_in = name == "ascend310p"
    device = torch.device("cpu") if on_stand_in else device
    if reason := ENCODER_ATTENTION.support(device, torch.float16)[name]:
        pytest.skip(reason)
    return SimpleNamespace(
        name=name,
        device=device,
        refusal=partial(ENCODER_ATTENTION.backends[name].refusal, device),
        attend=partial(encoder_attention, backend=name),
        check=partial(assert_attends, computed_in=torch.float16 if on_stand_in else None),
    )
