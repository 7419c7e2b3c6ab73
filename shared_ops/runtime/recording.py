"""Watching one call of an operator, to learn the allocations and launches that it amounts to."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shared_ops.runtime.launch import launch_observer

_aten = torch.ops.aten
_ALLOCATORS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
# A replay holds every allocation at once, so a call that allocates in a loop is not replayed.
_MAX_ALLOCATIONS = 12
_STREAM = object()


class _Pointer(NamedTuple):
    buffer: int
    offset: int  # in bytes


class Step(NamedTuple):
    launch: Callable[..., None]  # Triton's launcher of a compiled kernel
    constants: list[Any]
    # Picks from one list: the buffers' addresses, the views', the stream, and `constants`.
    pick_arguments: Callable[[list[Any]], tuple[Any, ...]]


class Recipe(NamedTuple):
    """Buffers are numbered: the call's tensors in order, then its allocations."""

    allocations: list[tuple[Any, ...]]  # shape, strides, dtype
    views: list[_Pointer]
    steps: list[Step]
    pick_result: Callable[[list[torch.Tensor]], Any] | None


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.device = inputs[0].device
        self.buffers = list(inputs)
        # The tensors are kept so that their ids stay unique.
        self.sources = {id(tensor): (i, tensor) for i, tensor in enumerate(inputs)}
        self.allocations: list[tuple[Any, ...]] = []
        self.launches: list[tuple[Any, list[Any]]] = []
        self.unexplained_launches = 0
        self.replayable = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.replayable:
            allocates = op.overloadpacket in _ALLOCATORS
            self.replayable = (
                self._allocated(result) if allocates else self._viewed(op, args, result)
            )
        return result

    def _allocated(self, tensor: torch.Tensor) -> bool:
        self.sources[id(tensor)] = len(self.buffers), tensor
        self.buffers.append(tensor)
        self.allocations.append((tuple(tensor.shape), tensor.stride(), tensor.dtype))
        return tensor.device == self.device and len(self.allocations) <= _MAX_ALLOCATIONS

    def _viewed(self, op: Any, args: Any, result: Any) -> bool:
        if not op.is_view or id(args[0]) not in self.sources:
            return False
        views, storage = tree_leaves(result), args[0].untyped_storage().data_ptr()
        self.sources.update({id(view): (self.sources[id(args[0])][0], view) for view in views})
        return all(view.untyped_storage().data_ptr() == storage for view in views)

    def triton_launched(self, metadata: Any) -> None:
        self.unexplained_launches += 1

    def launcher_ran(self, kernel: Any, grid: tuple[int, ...], args: list[Any]) -> None:
        self.unexplained_launches -= 1
        for position, value in enumerate(args):
            if isinstance(value, torch.Tensor):
                if id(value) not in self.sources:
                    self.replayable = False
                    return
                buffer = self.sources[id(value)][0]
                offset = value.data_ptr() - self.buffers[buffer].data_ptr()
                args[position] = _Pointer(buffer, offset)
        metadata = hook = None
        head = [*grid, _STREAM, kernel.function, kernel.packed_metadata, metadata, hook, hook]
        self.launches.append((kernel.run, head + args))

    def recipe(self, result: Any) -> Recipe | None:
        if not (self.replayable and self.launches) or self.unexplained_launches:
            return None
        results = result if type(result) is tuple and len(result) > 1 else (result,)
        numbers = []
        for tensor in () if result is None else results:
            number, _ = self.sources.get(id(tensor), (None, None))
            if number is None or _layout(tensor) != _layout(self.buffers[number]):
                return None
            numbers.append(number)
        pointers = {arg for _, args in self.launches for arg in args if type(arg) is _Pointer}
        views = sorted(pointer for pointer in pointers if pointer.offset)
        variables = [*(_Pointer(i, 0) for i in range(len(self.buffers))), *views, _STREAM]
        steps = [_step(launch, args, variables) for launch, args in self.launches]
        return Recipe(self.allocations, views, steps, itemgetter(*numbers) if numbers else None)


def _step(launch: Callable[..., None], args: list[Any], variables: list[Any]) -> Step:
    constants: list[Any] = []
    places = []
    for arg in args:
        if arg is _STREAM or type(arg) is _Pointer:
            places.append(variables.index(arg))
        else:
            places.append(len(variables) + len(constants))
            constants.append(arg)
    return Step(launch, constants, itemgetter(*places))


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def record(call: Callable[[], Any], inputs: list[torch.Tensor]) -> tuple[Any, Recipe | None]:
    """Run `call`, which reads the distinct tensors `inputs`.

    There is a recipe only if it does nothing but allocate, take views and use launchers, and
    returns whole buffers.
    """
    from triton import knobs

    recorder = _Recorder(inputs)
    knobs.runtime.launch_enter_hook.add(recorder.triton_launched)
    token = launch_observer.set(recorder.launcher_ran)
    try:
        with recorder:
            result = call()
    finally:
        launch_observer.reset(token)
        knobs.runtime.launch_enter_hook.remove(recorder.triton_launched)
    return result, recorder.recipe(result)
