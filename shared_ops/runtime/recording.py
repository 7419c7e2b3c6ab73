"""Watching one call of an operator, to learn the allocations and launches that it amounts to."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shared_ops.runtime.launch import launch_observer
from shared_ops.runtime.recipe import STREAM, Allocation, Pointer, Recipe, make_recipe

_aten = torch.ops.aten
_ALLOCATORS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
# A replay holds every allocation at once, so a call that allocates in a loop is not replayed.
_MAX_ALLOCATIONS = 12


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.device = inputs[0].device
        self.buffers = list(inputs)
        # The tensors are kept so that their ids stay unique.
        self.sources = {id(tensor): (i, tensor) for i, tensor in enumerate(inputs)}
        self.allocations: list[Allocation] = []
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
        self.allocations.append(Allocation(tuple(tensor.shape), tensor.stride(), tensor.dtype))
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
        if kernel.metadata.global_scratch_size or kernel.metadata.instrumentation_mode:
            self.replayable = False  # its launcher has work of its own to do
        for position, value in enumerate(args):
            if isinstance(value, torch.Tensor):
                if id(value) not in self.sources:
                    self.replayable = False
                    return
                buffer = self.sources[id(value)][0]
                offset = value.data_ptr() - self.buffers[buffer].data_ptr()
                args[position] = Pointer(buffer, offset)
        metadata = hook = None
        head = [*grid, STREAM, kernel.function, kernel.packed_metadata, metadata, hook, hook]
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
        inputs = len(self.buffers) - len(self.allocations)
        return make_recipe(inputs, self.allocations, self.launches, numbers)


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
