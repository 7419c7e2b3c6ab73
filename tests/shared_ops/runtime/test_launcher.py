"""The launcher keeps one compilation for each of Triton's own specialisations."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
from triton.backends.amd.compiler import HIPBackend
from triton.backends.nvidia.compiler import CUDABackend

from shared_ops.runtime import launch
from shared_ops.runtime.launch import unspecialized


@unspecialized("varying")
class Pool(NamedTuple):
    fixed: Any
    varying: Any


class Compiled:
    name, hash = "kernel", "digest"

    def __init__(self, launches):
        self.launches = launches

    def __getitem__(self, grid):
        return lambda *args: self.launches.append((self, args))


@pytest.fixture
def launched(monkeypatch):
    """`launched(backend, *arguments)` numbers the compilation that each argument is given to."""
    monkeypatch.setattr(launch, "triton_is_interpreted", lambda: False)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_device=lambda: 0))
    monkeypatch.setattr(launch.triton.runtime, "driver", driver)

    def launched(backend, *arguments):
        monkeypatch.setattr(launch, "_triton_backend", lambda: backend)
        launches = []
        kernel = SimpleNamespace(arg_names=["x"], warmup=lambda *_, **__: Compiled(launches))
        launcher = launch.Launcher(kernel)
        for argument in arguments:
            launcher((1,), argument)
        assert all(got is given for (_, (got,)), given in zip(launches, arguments, strict=True))
        kernels = list(dict.fromkeys(compiled for compiled, _ in launches))
        return [kernels.index(compiled) for compiled, _ in launches]

    return launched


def test_a_kernel_for_a_small_pool_is_not_given_a_large_one(launched):
    """AMD's compiler addresses a tensor of under 2 GiB in 32 bits."""
    small, large = (torch.empty(size, dtype=torch.uint8) for size in (64, 1 << 31))
    assert launched(HIPBackend, small, large, small) == [0, 1, 0]
    assert launched(CUDABackend, small, large, small) == [0, 0, 0]


def test_a_tuples_unspecialized_fields_share_a_compilation(launched):
    x = torch.empty(8)
    assert launched(CUDABackend, *(Pool(16, n) for n in (1, 16, 17, 1 << 31))) == [0, 0, 0, 1]
    assert launched(CUDABackend, *(Pool(16, y) for y in (x, x[1:], x.half(), None))) == [0, 0, 1, 2]
    assert launched(CUDABackend, *(Pool(n, 0) for n in (1, 16, 17))) == [0, 1, 2]
