import pytest

from shared_ops.runtime.devices import gluon_refusal


@pytest.fixture(scope="session", params=["reference", "triton", "hopper"])
def backend(request, device):
    if request.param == "hopper" and (reason := gluon_refusal(device)):
        pytest.skip(reason)
    return request.param


@pytest.fixture(scope="session", params=["plain", "fp8_ds_mla"])
def kv_format(request):
    return request.param
