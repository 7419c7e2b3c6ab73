"""Tools for catching a kernel that writes too little, too much, or talks to the host."""

import math
from contextlib import contextmanager

import pytest
import torch

from shared_ops.runtime.devices import is_hopper

needs_hopper = pytest.mark.skipif(
    not (torch.cuda.is_available() and is_hopper(torch.device("cuda", 0))), reason="needs sm90"
)

_GUARD_BYTES = 512
_POISON = 0xFF  # NaN in every float format, and -1 in every signed integer


class Guarded:
    """A poisoned tensor with guard bytes on both sides, and `gap` elements between its rows."""

    def __init__(self, shape, dtype, device, gap=0):
        rows, row_size = shape[0], math.prod(shape[1:])
        size = rows * (row_size + gap) * dtype.itemsize
        self._bytes = torch.full(
            (size + 2 * _GUARD_BYTES,), _POISON, dtype=torch.uint8, device=device
        )
        body = self._bytes[_GUARD_BYTES:-_GUARD_BYTES].view(dtype).view(rows, row_size + gap)
        self.tensor = body[:, :row_size].view(shape)
        self._gaps = body[:, row_size:]

    @classmethod
    def holding(cls, values, gap=0):
        guarded = cls(values.shape, values.dtype, values.device, gap)
        guarded.tensor.copy_(values)
        return guarded

    def assert_intact(self):
        gaps = self._gaps.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for guard in (self._bytes[:_GUARD_BYTES], self._bytes[-_GUARD_BYTES:], gaps):
            assert (guard == _POISON).all(), "bytes outside the tensor were written"


def relative_error(actual, expected):
    expected = expected.double()
    return ((actual.double() - expected).norm() / expected.norm().clamp_min(1e-30)).item()


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture_graph(call):
    """Warm `call` up and capture it. Returns the graph, and the result that a replay rewrites."""
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result
