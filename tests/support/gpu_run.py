"""`pytest --gpu`: only the tests that use the GPU, and a skip that it does not explain fails."""

import gc
import os
import re
from contextlib import nullcontext

import pytest
import torch

from shared_ops.runtime.devices import gpu_of
from testbed import gpu_memory, older_gpu
from tests.support import gpu_plan

# Why a test may skip, by whether the GPU is a Hopper. Any other reason is a missing tool.
_ON_ANY_GPU = ("before compute-sanitizer 2026.1",)
_ON_OTHER_GPUS = ("sm89", "sm90")
# Outside the pool: each of the Makefile's workers keeps a CUDA context of up to 0.9 GiB.
_WORKERS_GIB = 30


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help=__doc__)
    parser.addoption("--as-a100", action="store_true", help="with --gpu and -n: a few, as sm80")


def _is_hopper():
    return torch.cuda.get_device_capability() == (9, 0)


def pytest_configure(config):
    if not config.getoption("gpu"):
        return
    if not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a CUDA GPU, and torch finds none")
    total_gib = torch.cuda.get_device_properties(0).total_memory >> 30
    os.environ[gpu_memory.POOL_VARIABLE] = str(max(total_gib - _WORKERS_GIB, total_gib // 3))
    if config.getoption("as_a100") and _is_hopper():
        os.environ.update(older_gpu.variables(80))  # for the workers, which start after this


def _is_wanted(item):
    marked = any(item.get_closest_marker(name) for name in ("gpu", "any_device"))
    if not (marked or "device" in item.fixturenames):
        return False
    as_a100 = item.config.getoption("as_a100")
    return not as_a100 or any(re.search(tests, item.nodeid) for tests in gpu_plan.AS_AN_A100)


def _longest_first(item):
    misses = [not re.search(pattern, item.nodeid) for pattern in gpu_plan.FIRST]
    return [*misses, False].index(False), not item.get_closest_marker("slow")


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own
def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item)])
        items[:] = sorted(filter(_is_wanted, items), key=_longest_first)
        for item in items:
            if item.cls:  # its tests share an engine
                item.add_marker(pytest.mark.xdist_group(item.cls.__name__))
        gc.freeze()  # or each collection walks all that was imported


def pytest_runtest_setup(item):
    if item.config.getoption("as_a100"):
        if older_gpu.VARIABLE not in os.environ:
            pytest.skip("needs sm90")
        assert gpu_of(torch.device("cuda", 0)).arch == 80, "only a worker can pose: pass -n"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    claims = [gib for tests, gib in gpu_plan.CLAIMS_GIB.items() if re.search(tests, item.nodeid)]
    with gpu_memory.claimed(max(claims)) if claims else nullcontext():
        return (yield)


def _fail_if_unexpected(report, config):
    if not (config.getoption("gpu") and report.skipped):
        return report
    expected = _ON_ANY_GPU + (() if _is_hopper() else _ON_OTHER_GPUS)
    if not any(reason in str(report.longrepr) for reason in expected):
        report.outcome, report.longrepr = "failed", f"unexpected skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_unexpected((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_unexpected((yield), collector.config)


def pytest_runtest_logfinish():
    """An idle worker must not keep what its largest test needed."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 28:
        gpu_memory.release_cached()
