"""What the plain PyTorch operators share. They compute in float32, a bounded piece at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor


def pieces(rows: slice, size: int) -> Iterator[slice]:
    return (slice(i, min(i + size, rows.stop)) for i in range(rows.start, rows.stop, size))


def row_pieces(rows: int, width: int) -> Iterator[slice]:
    """Pieces of about a million values."""
    return pieces(slice(0, rows), max(1, (1 << 20) // max(1, width)))


def initial_state(pool: Tensor, slot: int, resumes: bool) -> Tensor:
    return (pool[slot] if resumes else torch.zeros_like(pool[slot])).float()


def _inverse_root(squares: Tensor, eps: float) -> Tensor:
    """NaN where the squares overflowed: zero would pass for an answer."""
    return (squares + eps).rsqrt() + squares * 0


def unit_length(x: Tensor) -> Tensor:
    return x * _inverse_root(x.square().sum(-1, keepdim=True), 1e-6)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    x = x.float()
    normed = x * _inverse_root(x.square().mean(-1, keepdim=True), eps)
    return normed if weight is None else normed * weight.float()
