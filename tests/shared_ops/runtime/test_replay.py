"""A replayed call does what the function would, and what cannot be replayed is not."""

import ctypes

import pytest
import torch
import triton
import triton.language as tl

from shared_ops.runtime import replay
from shared_ops.runtime.launch import Launcher
from shared_ops.runtime.overlap import check_no_overlap
from shared_ops.runtime.recording import launch_observer
from tests.shared_ops.layer_calls import CALLS
from tests.shared_ops.runtime.replay_calls import check_replays
from tests.support.ahead_of_time import compile_launches


@triton.jit
def _add(pair, out, amount):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.load(pair[0] + at) + tl.load(pair[1] + at) + amount)


def _add_on_the_host(pair, out, amount):
    """As a compiled kernel does, it takes tensors or their addresses."""

    def at(x):
        address = x if isinstance(x, int) else x.data_ptr()
        return torch.frombuffer((ctypes.c_float * 4).from_address(address), dtype=torch.float32)

    with torch.utils._python_dispatch._disable_current_modes():
        at(out).copy_(at(pair[0]) + at(pair[1]) + amount)


@pytest.fixture
def add(device, monkeypatch):
    """`add(x, amount, out)` is x[:4] + x[4:] + amount, and `add.plain` counts unreplayed calls."""
    launcher = Launcher(_add)

    def launch(*args):
        if device.type == "cuda":
            return launcher((1,), *args)
        _add_on_the_host(*args)
        if observer := launch_observer.get():
            observer(_add_on_the_host, args)

    if device.type == "cpu":
        monkeypatch.setattr(replay, "_is_tested_on", lambda device: True)

    @replay.replayed
    def add(x, amount, out=None):
        add.plain += 1
        out = x.new_empty(4) if out is None else out
        check_no_overlap({"x": x, "out": out}, ("out",))
        launch(tuple(x.contiguous().split(4)), out, amount)
        return out

    add.plain = 0
    return add


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_call_gets_its_own_tensors_and_scalars(add, device, mode):
    with mode():
        for start, amount in [(0, 2.0)] * 4 + [(1, 2.0), (0, 3.0)]:
            x = torch.randn(9, device=device)[start : start + 8]
            assert torch.equal(add(x, amount), x[:4] + x[4:] + amount)
    assert add.plain == 4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_that_copies_is_never_replayed(add, device, mode):
    with mode():
        for _ in range(4):
            x = torch.randn(16, device=device)[::2]
            assert torch.equal(add(x, 2.0), x[:4] + x[4:] + 2)
    assert add.plain == 4


def test_overlap_is_refused_after_calls_without_it(add, device):
    memory = torch.zeros(16, device=device)
    for _ in range(3):
        assert add(memory[:8], 2.0, out := memory[8:12]) is out
    assert add.plain == 2
    for _ in range(3):
        with pytest.raises(ValueError, match="must not overlap x"):
            add(memory[:8], 2.0, memory[4:8])


def test_only_tested_releases_replay(monkeypatch):
    monkeypatch.setattr(replay.devices, "triton_is_interpreted", lambda: False)
    monkeypatch.setattr(replay.devices, "triton_refusal", lambda device: None)
    is_tested = replay._is_tested_on.__wrapped__
    assert is_tested(None)
    with monkeypatch.context() as newer:
        newer.setattr(torch, "__version__", "2.15.0+cu130")
        assert not is_tested(None)
    monkeypatch.setattr(replay.devices, "triton_version", lambda: (3, 10))
    assert not is_tested(None)


@pytest.mark.slow
def test_the_operators_replay_their_own_launches():
    names = ["sparse", "cache_write", "indexer", "encoder", "jet", *CALLS]
    assert compile_launches(check_replays, 90, *names)
