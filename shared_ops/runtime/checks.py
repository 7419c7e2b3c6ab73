"""Argument checks whose errors name the argument. They read no tensor's values, so never sync."""

import math
from collections.abc import Collection

import torch

INT32 = (torch.int32,)
INDEX_DTYPES = (torch.int32, torch.int64)


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
    hint: str = "",
) -> None:
    """In `shape`, a number must match and a name such as "tokens" stands for any size."""
    check_is_tensor(name, tensor)
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must be {wanted}{hint}; got {tensor.dtype}")
    if not _fits(tensor.shape, shape):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}]{hint}; got {list(tensor.shape)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on device {device}; got {tensor.device}")


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")


def check_dense_rows(name: str, tensor: torch.Tensor) -> None:
    """For caches and outputs, which are never copied."""
    if _has_strided_rows(tensor) and tensor.numel():
        raise ValueError(f"{name} must have stride 1 in its last dimension; got {tensor.stride()}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_int(name: str, value: int, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an int; got {type(value).__name__}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {value}")


def check_positive(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive; got {value}")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {type(value).__name__}")


def check_not_empty(name: str, tensor: torch.Tensor) -> None:
    if tensor.numel() == 0:
        raise ValueError(f"{name} must not be empty; got shape {list(tensor.shape)}")


def output_like(out: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    """The caller's `out` once it is checked, or a new dense tensor."""
    if out is None:
        return like.new_empty(like.shape)
    check_tensor("out", out, tuple(like.shape), (like.dtype,), like.device)
    check_dense_rows("out", out)
    return out


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The input itself, unless its last dimension is strided: only then a copy."""
    return tensor.contiguous() if _has_strided_rows(tensor) else tensor


def _has_strided_rows(tensor: torch.Tensor) -> bool:
    return tensor.stride(-1) != 1 and tensor.shape[-1] > 1


def _fits(sizes: torch.Size, shape: tuple[int | str, ...]) -> bool:
    if len(sizes) != len(shape):
        return False
    for size, wanted in zip(sizes, shape, strict=True):
        if not isinstance(wanted, str) and size != wanted:
            return False
    return True
