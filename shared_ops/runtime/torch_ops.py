"""Making an operator's launch opaque to torch.compile, at no cost to eager calls."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import torch

P = ParamSpec("P")


def opaque_op(
    name: str, *, mutates: tuple[str, ...]
) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register `torch.ops.twinhull.<name>` for a function that fills the tensors in `mutates`.

    The public function checks its arguments and allocates, which traces; the decorated one picks
    a backend and launches, which does not. Eager calls skip the dispatcher, which would cost more
    than the launch.
    """

    def decorate(function: Callable[P, None]) -> Callable[P, None]:
        op = torch.library.custom_op(f"twinhull::{name}", function, mutates_args=mutates)
        op.register_fake(lambda *args, **kwargs: None)
        traced = getattr(torch.ops.twinhull, name).default

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            (traced if torch.compiler.is_compiling() else function)(*args, **kwargs)

        return call

    return decorate
