"""Skipping an operator's Python when it is called as it has been before.

A model's layers repeat one call with other tensors. Its checks, dispatch and tuning then give the
same answers, and cost more than a decode kernel runs for.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce, wraps
from operator import or_
from typing import Any, ParamSpec, TypeVar

import torch

from shared_ops.runtime.devices import triton_is_interpreted, triton_refusal
from shared_ops.runtime.recipe import Recipe, picker
from shared_ops.runtime.recording import record

P = ParamSpec("P")
R = TypeVar("R")

_MAX_KEYS, _MAX_SIGNATURES_A_KEY = 512, 8
_SCALARS = {int, float, bool, str, type(None)}
# torch.compile's own helpers check and allocate in a fraction of the time that Python takes.
_guards: Any = torch._C._dynamo.guards
_address = torch.Tensor.data_ptr


@dataclass
class _Signature:
    matches: Callable[..., bool]  # of the tensors
    recorded: bool = False
    recipe: Recipe | None = None


class _Form:
    """The calls whose arguments have the same names and types."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        tensors = [i for i, value in enumerate(values) if isinstance(value, torch.Tensor)]
        scalars = [i for i, value in enumerate(values) if type(value) in _SCALARS]
        self.is_plain = bool(tensors) and len(tensors) + len(scalars) == len(values)
        self.pick_tensors, self.pick_scalars = picker(tensors), picker(scalars)
        self.signatures: dict[tuple[Any, ...], deque[_Signature]] = defaultdict(
            lambda: deque(maxlen=_MAX_SIGNATURES_A_KEY)
        )

    def remember(self, key: tuple[Any, ...], tensors: tuple[torch.Tensor, ...]) -> None:
        device = tensors[0].device
        if torch.version.hip or triton_is_interpreted() or triton_refusal(device):
            return
        guard = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        # A guard never passes a call that is given one tensor twice.
        if guard.check(*tensors) and all(tensor.device == device for tensor in tensors):
            if len(self.signatures) >= _MAX_KEYS:
                self.signatures.clear()
            self.signatures[key].appendleft(_Signature(guard.check))


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    """On CUDA, repeat the allocations and launches of an earlier call with the same signature.

    The signature is each scalar's value and each tensor's shape, strides, dtype, device and
    16-byte alignment. What `function` does must depend on nothing else.
    """
    forms: dict[tuple[Any, ...], _Form] = {}

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return function(*args, **kwargs)
        values: tuple[Any, ...] = (*args, *kwargs.values()) if kwargs else args
        if (form := forms.get(kinds := (*kwargs, *map(type, values)))) is None:
            form = forms[kinds] = _Form(values)
        tensors = form.pick_tensors(values)
        if not (form.is_plain and tensors[0].is_cuda):
            return function(*args, **kwargs)

        addresses, device = [*map(_address, tensors)], torch._C._cuda_getDevice()
        misalignment = reduce(or_, addresses) & 15 and tuple(at & 15 for at in addresses)
        key = (device, misalignment, tensors[0].shape, form.pick_scalars(values))
        for signature in form.signatures.get(key, ()):
            if not signature.matches(*tensors):
                continue
            if signature.recipe:
                return _replay(signature.recipe, [*tensors], addresses, device)
            if signature.recorded:
                return function(*args, **kwargs)
            # The first call compiles and warms up, so the second is the one recorded.
            result, signature.recipe = record(lambda: function(*args, **kwargs), [*tensors])
            signature.recorded = True
            return result
        result = function(*args, **kwargs)
        if tensors[0].get_device() == device:
            form.remember(key, tensors)
        return result

    return call


def _replay(recipe: Recipe, buffers: list[torch.Tensor], addresses: list[int], device: int) -> Any:
    for allocation in recipe.allocations:
        buffers.append(buffer := _guards._empty_strided_cuda(*allocation))
        addresses.append(buffer.data_ptr())
    recipe.launch(addresses, torch._C._cuda_getCurrentRawStream(device))
    return recipe.pick_result(buffers) if recipe.pick_result else None
