"""The boundary between an operator's public function and its backends."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import torch

from shared_ops.runtime.overlap import check_no_overlap

P = ParamSpec("P")


def opaque_op(
    name: str, *, mutates: tuple[str, ...], in_place: tuple[str, ...] = ()
) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register `torch.ops.twinhull.<name>` for a function that fills the tensors in `mutates`.

    The public function checks its arguments and allocates, which traces; the decorated one picks
    a backend and launches, which does not. Eager calls skip the dispatcher, which would cost more
    than the launch. Addresses are known only here, so this is where overlap is refused: only the
    arguments in `in_place` may also be a mutated one.
    """

    def decorate(function: Callable[P, None]) -> Callable[P, None]:
        parameters = tuple(inspect.signature(function).parameters)

        @wraps(function)
        def checked(*args: Any, **kwargs: Any) -> None:
            arguments = (*zip(parameters, args, strict=False), *kwargs.items())
            tensors = {key: value for key, value in arguments if isinstance(value, torch.Tensor)}
            check_no_overlap(tensors, mutates, in_place)
            function(*args, **kwargs)

        op = torch.library.custom_op(f"twinhull::{name}", checked, mutates_args=mutates)
        op.register_fake(lambda *args, **kwargs: None)
        traced = getattr(torch.ops.twinhull, name).default

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            (traced if torch.compiler.is_compiling() else checked)(*args, **kwargs)

        return call

    return decorate
