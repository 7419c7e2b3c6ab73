"""Putting the caller's tensors in the terms that the kernels address them by."""

from functools import cache

import torch

from shared_ops.encoder.segments import lengths_from_offsets
from shared_ops.runtime.checks import dense_rows

_VECTOR = 8  # elements in a 16-byte load
_MAX_ROW_STRIDE = 1 << 23  # offsets inside one tile are 32-bit; those between tiles are not
_MIN_TILE = 16


@cache
def split_head(head_size: int) -> tuple[int, int]:
    """Two power-of-two widths that cover a head: 64 + 16 for 72 or 80. The second may be 0."""
    whole = max(_MIN_TILE, 1 << (head_size - 1).bit_length())
    rest = max(_MIN_TILE, 1 << (head_size - whole // 2 - 1).bit_length())
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def addressable(*tensors: torch.Tensor) -> tuple[list[torch.Tensor], list[int], int]:
    """The tensors, their (batch, row, head) strides, and the unit that those strides count in.

    Triton widens its loads only for strides that it knows to divide by 16, which 72 does not.
    Multiplying by a constant unit inside the kernel tells it enough.
    """
    usable, strides, low_bits = [], [], 0
    for tensor in tensors:
        stride = tensor.stride()
        if stride[-1] != 1 or stride[-3] >= _MAX_ROW_STRIDE:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            stride = tensor.stride()
        batch, row, head = stride[:-1] if len(stride) == 4 else (0, *stride[:-1])
        usable.append(tensor)
        strides += batch, row, head
        low_bits |= batch | row | head
    if low_bits % _VECTOR:
        return usable, strides, 1
    return usable, [stride // _VECTOR for stride in strides], _VECTOR


def device_offsets(name: str, offsets: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The offsets beside their tokens. Those given on the host are checked, which costs no sync."""
    if offsets.is_cpu:
        lengths_from_offsets(offsets.tolist(), len(tokens), name)
        offsets = offsets.to(tokens.device)
    return dense_rows(offsets)
