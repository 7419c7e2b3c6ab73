"""Skipping an operator's Python when it is called as it has been before.

A model's layers repeat one call with other tensors. Its checks, dispatch and tuning then give the
same answers, and cost more than a decode kernel runs for.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from shared_ops.runtime.devices import triton_is_interpreted, triton_refusal
from shared_ops.runtime.recording import STREAM_POSITION, Recipe, record

P = ParamSpec("P")
R = TypeVar("R")

_MAX_SIGNATURES = 512
_SCALARS = {int, float, bool, str, type(None)}
# Inductor's allocator takes a quarter of the time of `new_empty`.
_allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    """On CUDA, repeat the allocations and launches of an earlier call with the same signature.

    The signature is each scalar's value and each tensor's shape, strides, dtype, device and
    16-byte alignment. What `function` does must depend on nothing else.
    """
    known: dict[tuple[Any, ...], Recipe | str | None] = {}  # None: it cannot be replayed

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return function(*args, **kwargs)
        signature: list[Any] = [*kwargs]
        tensors, addresses = [], []
        for value in (*args, *kwargs.values()):
            if (kind := type(value)) in _SCALARS:
                signature += (kind, value)
            elif isinstance(value, torch.Tensor) and value.is_cuda:
                tensors.append(value)
                addresses.append(address := value.data_ptr())
                device = value.get_device()
                signature += (value.shape, value.stride(), value.dtype, device, address & 15)
            else:
                return function(*args, **kwargs)
        if not tensors or device != torch._C._cuda_getDevice():
            return function(*args, **kwargs)

        entry = known.get(key := tuple(signature), "new")
        if type(entry) is Recipe:
            return _replay(entry, tensors, addresses, device)
        # The first call compiles and warms up, so the second is the one recorded.
        if entry == "seen" and _can_record(tensors[0].device):
            result, known[key] = record(lambda: function(*args, **kwargs), tensors)
            return result
        result = function(*args, **kwargs)
        if entry == "new":
            if len(known) >= _MAX_SIGNATURES:
                known.clear()
            known[key] = "seen"
        return result

    return call


def _can_record(device: torch.device) -> bool:
    return not (torch.version.hip or triton_is_interpreted() or triton_refusal(device))


def _replay(recipe: Recipe, buffers: list[torch.Tensor], addresses: list[int], device: int) -> Any:
    allocations, steps, pick_result = recipe
    for allocation in allocations:
        buffers.append(buffer := _allocate(*allocation))
        addresses.append(buffer.data_ptr())
    stream = torch._C._cuda_getCurrentRawStream(device)
    for launch, template, pointers in steps:
        values = template.copy()
        values[STREAM_POSITION] = stream
        for position, number, offset in pointers:
            values[position] = addresses[number] + offset
        launch(*values)
    return pick_result(buffers) if pick_result else None
