"""The most tensor memory that a call holds at once, on any device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def _storages(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value.untyped_storage()
        elif isinstance(value, list | tuple):
            yield from _storages(value)


class _Allocations(TorchDispatchMode):
    live = peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        inputs = {storage.data_ptr() for storage in _storages([*args, *(kwargs or {}).values()])}
        for storage in _storages([result]):
            if storage.data_ptr() not in inputs:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def scratch_bytes(call):
    """What `call()` allocates at its peak beyond what it returns, and its result."""
    with _Allocations() as allocations:
        result = call()
    return allocations.peak - allocations.live, result
