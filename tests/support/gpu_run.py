"""`pytest --gpu`: only the tests that use the GPU, and a skip that it does not explain fails."""

import gc

import pytest
import torch

# Why a test may skip, by whether the GPU is a Hopper. Any other reason is a missing tool.
_ON_ANY_GPU = ("before compute-sanitizer 2026.1",)
_ON_OTHER_GPUS = ("sm89", "sm90")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help=__doc__)


def pytest_configure(config):
    if config.getoption("gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a CUDA GPU, and torch finds none")


def _uses_the_gpu(item):
    marked = any(item.get_closest_marker(name) for name in ("gpu", "any_device"))
    return marked or "device" in item.fixturenames


def _longest_first(item):
    return "a100" not in item.name, not item.get_closest_marker("slow")


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own
def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu"):
        config.hook.pytest_deselected(items=[item for item in items if not _uses_the_gpu(item)])
        items[:] = filter(_uses_the_gpu, items)
        items.sort(key=_longest_first)
        for item in items:
            if item.cls:  # its tests share an engine
                item.add_marker(pytest.mark.xdist_group(item.cls.__name__))


def _fail_if_unexpected(report, config):
    if not (config.getoption("gpu") and report.skipped):
        return report
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    expected = _ON_ANY_GPU + (() if is_hopper else _ON_OTHER_GPUS)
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
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 29:
        gc.collect()
        torch.cuda.empty_cache()
