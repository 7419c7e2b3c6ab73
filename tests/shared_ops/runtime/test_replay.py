"""A replayed call does what the function would, and what cannot be replayed is not."""

import pytest
import torch
import triton
import triton.language as tl

from shared_ops.runtime.launch import Launcher
from shared_ops.runtime.replay import replayed

pytestmark = pytest.mark.gpu


@triton.jit
def _add(a, b, out, stride, amount):
    at = tl.arange(0, 8)
    tl.store(out + at, tl.load(a + at * stride) + tl.load(b + at) + amount)


@pytest.fixture(scope="module")
def add():
    return Launcher(_add)


def test_later_calls_skip_the_function_and_use_their_own_tensors(device, add):
    runs = []

    @replayed
    def twice(a, b, *, amount):
        runs.append(amount)
        scratch, out = a.new_empty(2, 8), a.new_empty(8)
        add((1,), a, b[8:], scratch[1], a.stride(0), amount)
        add((1,), scratch[1], b, out, 1, amount)
        return out, b

    results = []
    for amount, step in [(2.0, 1)] * 5 + [(3.0, 1), (2.0, 2)]:
        a, b = torch.randn(8 * step, device=device)[::step], torch.randn(16, device=device)
        out, same = twice(a, b, amount=amount)
        assert same is b
        results.append((out, a + b[8:] + b[:8] + 2 * amount))
    assert runs == [2, 2, 3, 2]
    for out, expected in results:
        torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("extra", ["arithmetic", "copy", "bare launch", "captured", "aliased"])
def test_anything_else_keeps_the_function_running(device, add, extra):
    runs, captured = [], torch.zeros(8, device=device)

    @replayed
    def function(a, b):
        runs.append(extra)
        out = a.new_empty(8)
        a = a.view(2, 4).T.reshape(8) if extra == "copy" else a
        add((1,), a, captured if extra == "captured" else b, out, 1, 0.0)
        if extra == "arithmetic":
            out.mul_(2)
        if extra == "bare launch":
            _add[(1,)](out, b, out, 1, 0.0)
        return out

    a, b = torch.randn(8, device=device), torch.randn(8, device=device)
    results = [function(a, a if extra == "aliased" else b) for _ in range(4)]
    assert len(runs) == 4
    assert torch.equal(results[0], results[-1])
