"""Watching one call of an operator, to learn the allocations and launches that it amounts to."""

from collections.abc import Callable
from contextvars import ContextVar
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_ALLOCATORS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
# A replay holds every allocation at once, so a call that allocates in a loop is not replayed.
_MAX_ALLOCATIONS = 12

# `Launcher` tells it of each launch: the function that it calls, and the arguments.
launch_observer: ContextVar[Callable[..., None] | None] = ContextVar("observer", default=None)


class _Pointer(NamedTuple):
    buffer: int  # the call's tensors in order, then its allocations
    offset: int  # in bytes


class _Template(NamedTuple):
    """A launch's arguments, or a tuple among them, and the places that change with the call."""

    values: tuple[Any, ...]
    pointers: list[tuple[int, _Pointer]]
    tuples: list[tuple[int, "_Template"]]

    @classmethod
    def of(cls, values: tuple[Any, ...]) -> "_Template":
        pointers = [(i, value) for i, value in enumerate(values) if type(value) is _Pointer]
        tuples = [(i, cls.of(value)) for i, value in enumerate(values) if type(value) is tuple]
        return cls(values, pointers, [(i, t) for i, t in tuples if t.pointers or t.tuples])

    def filled(self, addresses: list[int]) -> tuple[Any, ...]:
        values = list(self.values)
        for position, (buffer, offset) in self.pointers:
            values[position] = addresses[buffer] + offset
        for position, template in self.tuples:
            values[position] = template.filled(addresses)
        return tuple(values)


class Recipe(NamedTuple):
    allocations: list[tuple[Any, ...]]  # shape, strides and dtype
    launches: list[tuple[Callable[..., None], _Template]]
    pick_result: Callable[[list[torch.Tensor]], Any] | None

    def run(self, buffers: list[torch.Tensor], addresses: list[int]) -> Any:
        """Both lists start with the call's tensors, and are extended."""
        device = buffers[0].device
        for shape, strides, dtype in self.allocations:
            buffers.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
            addresses.append(buffers[-1].data_ptr())
        for launch, template in self.launches:
            launch(*template.filled(addresses))
        return self.pick_result(buffers) if self.pick_result else None


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.buffers = list(inputs)
        # The tensors are kept so that their ids stay unique.
        self.sources = {id(tensor): (i, tensor) for i, tensor in enumerate(inputs)}
        self.allocations: list[tuple[Any, ...]] = []
        self.launches: list[tuple[Callable[..., None], _Template]] = []
        self.replayable = all(tensor.device == inputs[0].device for tensor in inputs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.replayable and op.overloadpacket in _ALLOCATORS:
            self.replayable = self._allocated(result)
        elif self.replayable:
            self.replayable = op.is_view and self._viewed(args[0], result)
        return result

    def _allocated(self, tensor: torch.Tensor) -> bool:
        self.sources[id(tensor)] = len(self.buffers), tensor
        self.buffers.append(tensor)
        self.allocations.append((tuple(tensor.shape), tensor.stride(), tensor.dtype))
        return tensor.device == self.buffers[0].device and len(self.allocations) <= _MAX_ALLOCATIONS

    def _viewed(self, base: torch.Tensor, result: Any) -> bool:
        """Some ops that may give a view, such as `reshape`, copy when they must."""
        if id(base) not in self.sources:
            return False
        views = [result] if isinstance(result, torch.Tensor) else result
        self.sources.update({id(view): (self.sources[id(base)][0], view) for view in views})
        storage = base.untyped_storage().data_ptr()
        return all(view.untyped_storage().data_ptr() == storage for view in views)

    def launched(self, launch: Callable[..., None], args: tuple[Any, ...]) -> None:
        self.launches.append((launch, _Template.of(self._with_pointers(args))))

    def _with_pointers(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._with_pointers, value))
        if isinstance(value, torch.Tensor) and not value.numel():
            return 0  # its address, wherever it was sliced from
        if isinstance(value, torch.Tensor) and id(value) in self.sources:
            buffer = self.sources[id(value)][0]
            return _Pointer(buffer, value.data_ptr() - self.buffers[buffer].data_ptr())
        # A tensor from elsewhere, or a descriptor of one, may be gone by the next call.
        self.replayable &= not isinstance(getattr(value, "base", value), torch.Tensor)
        return value

    def recipe(self, result: Any) -> Recipe | None:
        if not (self.replayable and self.launches):
            return None
        results = () if result is None else result if type(result) is tuple else (result,)
        numbers = [self.sources.get(id(tensor), (-1,))[0] for tensor in results]
        for number, tensor in zip(numbers, results, strict=True):
            if number < 0 or _layout(tensor) != _layout(self.buffers[number]):
                return None
        pick_result = itemgetter(*numbers) if numbers else None
        return Recipe(self.allocations, self.launches, pick_result)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def record(call: Callable[[], Any], inputs: list[torch.Tensor]) -> tuple[Any, Recipe | None]:
    """Run `call`, whose tensors are `inputs`. It must launch kernels only through `Launcher`.

    There is a recipe only if it does nothing else but allocate and take views, and returns whole
    buffers.
    """
    recorder = _Recorder(inputs)
    token = launch_observer.set(recorder.launched)
    try:
        with recorder:
            result = call()
    finally:
        launch_observer.reset(token)
    return result, recorder.recipe(result)
