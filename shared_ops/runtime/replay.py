"""Skipping an operator's Python when it is called as it has been before.

A model's layers repeat one call with other tensors. Its checks, dispatch and tuning then give the
same answers, and outside a CUDA graph they cost more than a short batch's kernels run for.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch

from shared_ops.runtime import devices
from shared_ops.runtime.recording import Recipe, record

P = ParamSpec("P")
R = TypeVar("R")

# Recording leans on torch's dispatch modes, and replaying on Triton's compiled kernels taking plain
# addresses. Under other releases, every call takes the full path.
TORCH_RELEASES = ((2, 11), (2, 14))

_MAX_SIGNATURES = 512
_TENSORS = {torch.Tensor, torch.nn.Parameter}
_SCALARS = {int, float, bool, str, type(None), torch.dtype}


@dataclass
class _Signature:
    """The calls with the same scalars, and tensors of the same shapes, strides and types."""

    spans: list[int]  # the bytes from each tensor's first element to past its last
    seen: set[tuple[Any, ...]] = field(default_factory=set)  # placements
    recipes: dict[tuple[Any, ...], Recipe | None] = field(default_factory=dict)


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    """On a GPU, repeat the allocations and launches of an earlier call like this one.

    Alike means the same signature and placement. What `function` does may depend on nothing else.
    """
    signatures: dict[tuple[Any, ...], _Signature] = {}

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        key: list[Any] = [*kwargs]
        if not (_describe((*args, *kwargs.values()), key, tensors) and _can_replay(tensors)):
            return function(*args, **kwargs)
        if (signature := signatures.get(frozen := tuple(key))) is None:
            if len(signatures) >= _MAX_SIGNATURES:
                signatures.clear()
            signature = signatures[frozen] = _Signature([*map(_span, tensors)])

        addresses = [tensor.data_ptr() for tensor in tensors]
        placement = _placement(addresses, signature.spans)
        if recipe := signature.recipes.get(placement):
            return recipe.run(tensors, addresses)
        # The first call compiles and warms up, so the second is the one recorded.
        if placement in signature.seen and placement not in signature.recipes:
            result, recipe = record(lambda: function(*args, **kwargs), tensors)
            signature.recipes[placement] = recipe
            return result
        result = function(*args, **kwargs)
        if len(signature.seen) < _MAX_SIGNATURES:
            signature.seen.add(placement)
        return result

    return call


def _describe(values: Iterable[Any], key: list[Any], tensors: list[torch.Tensor]) -> bool:
    """Extends the key and the tensors. False at a value that no key can describe."""
    for value in values:
        if (kind := type(value)) in _TENSORS:
            tensors.append(value)
            key += value.shape, value.stride(), value.dtype, value.device
        elif kind in _SCALARS:
            key += kind, value
        elif isinstance(value, tuple) and _describe(value, key, tensors):
            key += kind, len(value)
        else:
            return False
    return True


def _can_replay(tensors: list[torch.Tensor]) -> bool:
    if not tensors or not _is_tested_on(device := tensors[0].device):
        return False
    return device.index is None or device.index == torch.cuda.current_device()


@cache
def _is_tested_on(device: torch.device) -> bool:
    if devices.triton_is_interpreted() or devices.triton_refusal(device):
        return False
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    return release in TORCH_RELEASES and devices.triton_version() in devices.TRITON_RELEASES


def _span(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _placement(addresses: list[int], spans: list[int]) -> tuple[Any, ...]:
    """Each tensor's alignment, and the distances among those whose ranges meet.

    The first selects the compiled kernels, and the second settles the check for overlap.
    """
    distances = []
    first = end = 0
    for number in sorted(range(len(addresses)), key=addresses.__getitem__):
        if (start := addresses[number]) < end:
            distances.append((first, number, start - addresses[first]))
            end = max(end, start + spans[number])
        else:
            first, end = number, start + spans[number]
    return (*[address & 15 for address in addresses], *sorted(distances))
