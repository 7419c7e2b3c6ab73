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
STREAM_POSITION = 3


class Step(NamedTuple):
    launch: Callable[..., None]  # Triton's launcher of a compiled kernel
    values: list[Any]  # its arguments, but for the stream and the pointers
    pointers: list[tuple[int, int, int]]  # position in `values`, buffer, offset in bytes


class Recipe(NamedTuple):
    """Buffers are numbered: the call's tensors in order, then its allocations."""

    allocations: list[tuple[Any, ...]]  # shape, strides, dtype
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
        self.steps: list[Step] = []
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
        stream = metadata = hook = None
        args = [*grid, stream, kernel.function, kernel.packed_metadata, metadata, hook, hook, *args]
        pointers = []
        for position, value in enumerate(args):
            if isinstance(value, torch.Tensor):
                if id(value) not in self.sources:
                    self.replayable = False
                    return
                buffer = self.sources[id(value)][0]
                offset = value.data_ptr() - self.buffers[buffer].data_ptr()
                pointers.append((position, buffer, offset))
                args[position] = 0
        self.steps.append(Step(kernel.run, args, pointers))

    def recipe(self, result: Any) -> Recipe | None:
        if not (self.replayable and self.steps) or self.unexplained_launches:
            return None
        if result is None:
            return Recipe(self.allocations, self.steps, None)
        numbers = []
        for tensor in result if type(result) is tuple and len(result) > 1 else (result,):
            number, _ = self.sources.get(id(tensor), (None, None))
            if number is None or _layout(tensor) != _layout(self.buffers[number]):
                return None
            numbers.append(number)
        return Recipe(self.allocations, self.steps, itemgetter(*numbers))


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def record(call: Callable[[], Any], inputs: list[torch.Tensor]) -> tuple[Any, Recipe | None]:
    """Run `call`, which reads `inputs`.

    There is a recipe only if its inputs are distinct, it does nothing but allocate, take views and
    use launchers, and it returns whole buffers.
    """
    from triton import knobs

    recorder = _Recorder(inputs)
    recorder.replayable = len(recorder.sources) == len(inputs)
    knobs.runtime.launch_enter_hook.add(recorder.triton_launched)
    token = launch_observer.set(recorder.launcher_ran)
    try:
        with recorder:
            result = call()
    finally:
        launch_observer.reset(token)
        knobs.runtime.launch_enter_hook.remove(recorder.triton_launched)
    return result, recorder.recipe(result)
