import pytest
import torch

from shared_ops.jet.backends import JET_CORE


def _if_it_runs(name, device):
    if reason := JET_CORE.support(device, torch.bfloat16)[name]:
        pytest.skip(reason)
    return name


@pytest.fixture(params=JET_CORE.backends)
def backend(request, device):
    return _if_it_runs(request.param, device)


@pytest.fixture(params=["triton", "hopper"])
def kernels(request, device):
    return _if_it_runs(request.param, device)
