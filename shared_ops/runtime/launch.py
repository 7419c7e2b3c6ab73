"""Launching a Triton kernel without Triton's argument binding."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

_INT32_LIMIT = 1 << 31

# Told of each launch: the compiled kernel, the grid and every argument.
launch_observer: ContextVar[Callable[..., None] | None] = ContextVar("observer", default=None)


class Launcher:
    """A kernel with its constexpr arguments and compile options fixed. Build one and keep it.

        add = Launcher(add_kernel, BLOCK=128, num_warps=4)
        add((blocks,), x, y, count)

    A tensor comes first, and the constexpr parameters last. Triton binds, specialises
    and hashes every argument on every launch; this does so once for each kind of call.
    """

    def __init__(self, kernel: Any, **constants: Any) -> None:
        self._kernel = kernel
        self._constants = {"enable_fp_fusion": True} | constants  # Triton 3.10 turns it off
        self._constant_values = [constants[name] for name in kernel.arg_names if name in constants]
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: tuple[int, ...], *args: Any) -> None:
        # The key holds all that Triton specialises on: types, alignment and ones.
        key: list[Any] = [args[0].device]
        values = []
        for value in args:
            if type(value) is int:
                wide = not -_INT32_LIMIT <= value < _INT32_LIMIT
                key.append(-1 if value == 1 else (not value & 15) + 2 * wide)
            elif isinstance(value, torch.Tensor):
                key.append(value.dtype)
                value = value.data_ptr()
                key.append(not value & 15)
            elif value is None or isinstance(value, float | bool):
                key.append(type(value))
            else:
                self._kernel[grid](*args, **self._constants)
                return
            values.append(value)
        if (compiled := self._compiled.get(kind := tuple(key))) is None:
            # The interpreter returns None, and so comes here every time.
            compiled = self._compiled[kind] = self._kernel[grid](*args, **self._constants)
        else:
            compiled[(*grid, 1, 1)](*values, *self._constant_values)
        if observer := launch_observer.get():
            observer(compiled, (*grid, 1, 1)[:3], [*args, *self._constant_values])
