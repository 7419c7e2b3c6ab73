"""A call's allocations and launches, in the form that is quickest to repeat."""

from collections.abc import Callable, Sequence
from copy import copy
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import torch

STREAM = object()  # stands for the current stream among a launch's arguments
_ALIGNMENT = 512  # that of torch's allocator

Picker = Callable[[Sequence[Any]], Any]


class Pointer(NamedTuple):
    """Buffers are numbered: the call's tensors in order, then its allocations."""

    buffer: int
    offset: int  # in bytes


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if prod(self.shape) else 0


class Step(NamedTuple):
    """It picks from one list: the buffers' addresses, the views', the stream and the constants."""

    launch: Callable[..., None]  # Triton's C function
    pick_arguments: Picker
    pick_tuple: Picker | None  # since Triton 3.8, the kernel's own arguments follow as one


class Recipe(NamedTuple):
    allocations: list[Allocation]
    views: list[Pointer]
    constants: list[Any]
    steps: list[Step]
    pick_result: Picker | None

    def launch(self, addresses: list[Any], stream: int) -> None:
        """`addresses` are the buffers'. The list is extended."""
        for number, offset in self.views:
            addresses.append(addresses[number] + offset)
        addresses.append(stream)
        addresses += self.constants
        for launch, pick_arguments, pick_tuple in self.steps:
            if pick_tuple:
                launch(*pick_arguments(addresses), pick_tuple(addresses))
            else:
                launch(*pick_arguments(addresses))


def picker(places: Sequence[int]) -> Picker:
    """As `itemgetter`, but it gives a sequence however few the places are."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def make_recipe(
    inputs: int,
    allocations: list[Allocation],
    launches: list[tuple[Any, list[Any]]],
    results: list[int],
) -> Recipe:
    """`launches` holds Triton's launchers with their arguments, and `results` buffer numbers."""
    allocations, moved = _merge_scratch(inputs, allocations, results)
    launches = [(launcher, [_move(arg, moved) for arg in args]) for launcher, args in launches]
    pointers = {arg for _, args in launches for arg in args if type(arg) is Pointer}
    views = sorted(pointer for pointer in pointers if pointer.offset)
    variables = [*(Pointer(i, 0) for i in range(inputs + len(allocations))), *views, STREAM]
    constants: list[Any] = []

    def place(arg: Any) -> int:
        if arg is STREAM or type(arg) is Pointer:
            return variables.index(arg)
        constants.append(arg)
        return len(variables) + len(constants) - 1

    steps = []
    for launcher, args in launches:
        *head, last = native = _native_arguments(launcher, args)
        nested = type(last) is tuple and last is not args[-1]
        pick_arguments = picker([*map(place, head if nested else native)])
        pick_tuple = picker([*map(place, last)]) if nested else None
        steps.append(Step(launcher.launch, pick_arguments, pick_tuple))
    pick_result = itemgetter(*(moved[number].buffer for number in results)) if results else None
    return Recipe(allocations, views, constants, steps, pick_result)


def _merge_scratch(
    inputs: int, allocations: list[Allocation], results: list[int]
) -> tuple[list[Allocation], dict[int, Pointer]]:
    """What is not returned shares one allocation. Also says where each buffer then starts."""
    numbered = dict(enumerate(allocations, inputs))
    returned = [number for number in numbered if number in results]
    moved = {number: Pointer(i, 0) for i, number in enumerate([*range(inputs), *returned])}
    merged, size = [numbered[number] for number in returned], 0
    for number in sorted(numbered.keys() - moved.keys()):
        moved[number] = Pointer(inputs + len(returned), size)
        size += -(-numbered[number].size // _ALIGNMENT) * _ALIGNMENT
    if len(returned) < len(allocations):
        merged.append(Allocation((size,), (1,), torch.uint8))
    return merged, moved


def _move(arg: Any, moved: dict[int, Pointer]) -> Any:
    if type(arg) is not Pointer:
        return arg
    return Pointer(moved[arg.buffer].buffer, moved[arg.buffer].offset + arg.offset)


def _native_arguments(launcher: Any, args: list[Any]) -> tuple[Any, ...]:
    """What the launcher would pass to its C function, whose signature differs by release."""
    calls = []
    listener = copy(launcher)
    listener.launch = lambda *native: calls.append(native)
    listener(*args)
    return calls[0]
