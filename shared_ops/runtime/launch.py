"""Launching a Triton kernel. Importing this module imports Triton."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
import triton
from triton.runtime.jit import MockTensor, native_specialize_impl

from shared_ops.runtime.devices import triton_is_interpreted
from shared_ops.runtime.recording import launch_observer
from shared_ops.runtime.usage import note_kernel

T = TypeVar("T")

_INT32_LIMIT = 1 << 31
_unspecialized: dict[Any, list[int]] = {}


def unspecialized(*fields: str) -> Callable[[T], T]:
    """For a NamedTuple of kernel arguments: the fields whose values must not cause a compilation.

    Triton's own `do_not_specialize` does not reach into tuples.
    """

    def mark(arguments: Any) -> Any:
        _unspecialized[arguments] = [arguments._fields.index(field) for field in fields]
        return arguments

    return mark


class Launcher:
    """A kernel with its constexpr arguments and compile options fixed. Build one and keep it.

        add = Launcher(add_kernel, BLOCK=128, num_warps=4)
        add((blocks,), x, y, count)

    The constexpr parameters come last. Triton binds every argument on every launch; this does so
    once for each of Triton's specialisations. A grid without programs only compiles.
    """

    def __init__(self, kernel: Any, **constants: Any) -> None:
        self._kernel = kernel
        self._constants = {"enable_fp_fusion": True} | constants  # Triton 3.10 turns it off
        self._constant_values = [constants[name] for name in kernel.arg_names if name in constants]
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._interpreted = triton_is_interpreted()

    def __call__(self, grid: tuple[int, ...], *args: Any) -> None:
        if self._interpreted:
            self._kernel[grid](*args, **self._constants)
            return
        general = tuple([_generalized(x) if isinstance(x, tuple) else x for x in args])
        device = triton.runtime.driver.active.get_current_device()
        key = device, native_specialize_impl(_triton_backend(), general, False, True, True)
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._kernel.warmup(*general, grid=grid, **self._constants)
            self._compiled[key] = compiled
            note_kernel(compiled.name, compiled.hash)
        launch, args = compiled[(*grid, 1, 1)], (*args, *self._constant_values)
        launch(*args)
        if observer := launch_observer.get():
            observer(launch, args)


@cache
def _triton_backend() -> Any:
    return triton.compiler.make_backend(triton.runtime.driver.active.get_current_target())


class _AnyTensor(MockTensor):
    """Promises no alignment and no size."""

    @staticmethod
    def data_ptr() -> int:
        return 1

    @staticmethod
    def ptr_range() -> int:
        return 1 << 63


_any_tensor = cache(_AnyTensor)


def _generalized(argument: Any) -> Any:
    """With stand-ins, which Triton finds nothing special in, for the unspecialized fields."""
    if not (positions := _unspecialized.get(type(argument))):
        return argument
    values = list(argument)
    for position in positions:
        if isinstance(value := values[position], torch.Tensor):
            values[position] = _any_tensor(value.dtype)
        elif value is not None:
            values[position] = 3 if -_INT32_LIMIT <= value < _INT32_LIMIT else (1 << 32) + 3
    return argument._make(values)
