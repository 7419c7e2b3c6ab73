"""What every operator does with inputs that require gradients: it runs, and `backward` raises."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


# An op, so that torch.compile can trace the backward pass without raising.
@torch.library.custom_op("twinhull::refuse_gradient", mutates_args=())
def _refuse_gradient(operator: str, gradient: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    raise RuntimeError(f"twinhull's {operator} is for inference, and computes no gradients")


_refuse_gradient.register_fake(lambda operator, gradient, source: torch.empty_like(source))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operator: str, result: torch.Tensor, *sources: torch.Tensor) -> Any:
        context.operator, context.sources = operator, [source.detach() for source in sources]
        return result.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        refusals = [_refuse_gradient(context.operator, gradient, x) for x in context.sources]
        return None, None, *refusals


def forward_only(function: Callable[P, R]) -> Callable[P, R]:
    """Caches, pools and `out` never join a graph. Only the tensors that come back do."""
    operator = function.__name__

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        sources = _needing_gradients((*args, *kwargs.values())) if torch.is_grad_enabled() else []
        if not sources:
            return function(*args, **kwargs)
        with torch.no_grad():
            result = function(*args, **kwargs)
        return _attached(result, operator, sources)

    return call


def _needing_gradients(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, tuple):
            found += _needing_gradients(value)
        elif isinstance(value, torch.Tensor) and value.requires_grad:
            found.append(value)
    return found


def _attached(result: Any, operator: str, sources: list[torch.Tensor]) -> Any:
    if isinstance(result, tuple):
        return tuple(_attached(tensor, operator, sources) for tensor in result)
    if result is None or not result.is_floating_point():
        return result
    return _NoBackward.apply(operator, result, *sources)
