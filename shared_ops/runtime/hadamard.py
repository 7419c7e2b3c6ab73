"""The Hadamard rotation that precedes the fp8 rounding of index queries and keys."""

from functools import cache

import torch


def hadamard_rotate(x: torch.Tensor) -> torch.Tensor:
    """x [..., dim] times Sylvester's orthonormal matrix; dim is a power of two.

    Products of two rotated rows stay the same, so rotate both queries and keys, or neither. The
    first call for a dtype builds the matrix, and must precede any CUDA graph's capture.
    """
    return x @ _matrix(x.shape[-1], x.dtype, x.device)


@cache
def _matrix(dim: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if dim < 1 or dim & (dim - 1):
        raise ValueError(f"a Hadamard rotation needs a width that is a power of two; got {dim}")
    signs = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    while len(signs) < dim:
        signs = torch.kron(signs.new_tensor([[1, 1], [1, -1]]), signs)
    return (signs * dim**-0.5).to(device, dtype)
