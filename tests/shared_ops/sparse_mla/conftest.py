import re

import pytest

from shared_ops.runtime.devices import ampere_refusal, gluon_refusal

REFUSALS = {"hopper": gluon_refusal, "ampere": ampere_refusal}
# `ampere` only attends, and not over DeepSeek V4's fp8 rows.
NOT_FOR_AMPERE = re.compile(
    r"dsv4|v4_byte|v4s_rows|either_cache_may_be_empty|test_(cache|read)\.py"
)


@pytest.fixture(scope="session", params=["reference", "triton", "ampere", "hopper"])
def backend(request, device):
    if request.param in REFUSALS and (reason := REFUSALS[request.param](device)):
        pytest.skip(reason)
    return request.param


@pytest.fixture(scope="session", params=["plain", "fp8_ds_mla"])
def kv_format(request):
    return request.param


def pytest_collection_modifyitems(items):
    def applies(item):
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        in_this_folder = item.path.parent.name == "sparse_mla"
        return not (in_this_folder and backend == "ampere" and NOT_FOR_AMPERE.search(item.nodeid))

    items[:] = filter(applies, items)
