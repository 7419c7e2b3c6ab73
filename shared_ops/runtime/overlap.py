"""Refusing to write a tensor that shares bytes with itself or with another argument.

Engines interleave several caches in one allocation, so overlapping address ranges prove nothing:
those cases are settled exactly, from the shapes and strides.
"""

from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

_MAX_SEARCH = 100_000  # steps of NumPy's solver; a layout that needs more counts as overlapping
_ANY_ADDRESS = 1 << 60


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Layout":
        return cls(tensor.shape, tensor.stride(), tensor.itemsize)

    def at(self, address: int) -> np.ndarray:
        """An array over memory that is never read."""
        interface = {
            "data": (address, True),
            "shape": tuple(self.shape),
            "strides": tuple(stride * self.itemsize for stride in self.strides),
            "typestr": f"|V{self.itemsize}",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def check_no_overlap(
    tensors: dict[str, torch.Tensor], written: tuple[str, ...], in_place: tuple[str, ...] = ()
) -> None:
    """A `written` tensor may be exactly one of those `in_place`, and may overlap no other."""
    storages = []
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        storages.append((name, start, start + storage.nbytes()))
    for name, start, end in storages:
        if name not in written:
            continue
        target = tensors[name]
        if not target.is_contiguous() and _overlaps_itself(target.shape, target.stride()):
            raise ValueError(f"{name} must not overlap itself; got strides {target.stride()}")
        for other, other_start, other_end in storages:
            if start < other_end and other_start < end and start and other != name:
                distance = tensors[other].data_ptr() - target.data_ptr()
                layouts = _Layout.of(target), _Layout.of(tensors[other])
                if other in in_place and distance == 0 and layouts[0] == layouts[1]:
                    continue
                if _share_bytes(*layouts, distance):
                    raise ValueError(f"{name} is written in place, and must not overlap {other}")


@lru_cache(maxsize=1024)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Each dimension must step over all that the finer ones span."""
    span = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


@lru_cache(maxsize=1024)
def _share_bytes(first: _Layout, second: _Layout, distance: int) -> bool:
    arrays = first.at(_ANY_ADDRESS), second.at(_ANY_ADDRESS + distance)
    return np.may_share_memory(*arrays, _MAX_SEARCH)
