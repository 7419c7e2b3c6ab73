"""The values that rope's backends receive. A call's arguments have been checked."""

from typing import NamedTuple

import torch
from torch import Tensor

from shared_ops.runtime.checks import check_not_empty, check_tensor
from shared_ops.runtime.dispatch import FLOAT_DTYPES


class NormRope(NamedTuple):
    """What is done to a head: an RMS norm if there is an `eps`, then rope if there are tables."""

    weight: Tensor | None
    eps: float | None
    cos: Tensor | None
    sin: Tensor | None

    @property
    def pairs(self) -> int:
        return 0 if self.cos is None else self.cos.shape[1]


class RopeCall(NamedTuple):
    x: Tensor
    positions: Tensor
    steps: NormRope
    inverse: bool
    out: Tensor


def check_rope(rope: tuple[Tensor, ...], dim: int, device: torch.device) -> None:
    if not isinstance(rope, tuple) or len(rope) != 2:
        raise TypeError(f"rope must be a tuple of two tensors, cos and sin; got {type(rope)}")
    cos, sin = rope
    check_tensor("rope's cos", cos, ("positions", "pairs"), FLOAT_DTYPES, device)
    check_tensor("rope's sin", sin, tuple(cos.shape), (cos.dtype,), device)
    check_not_empty("rope's cos", cos)
    if dim % 2 or 2 * cos.shape[1] > dim:
        raise ValueError(
            f"rope turns {cos.shape[1]} pairs, so a head must have an even number of channels, "
            f"at least {2 * cos.shape[1]}; got {dim}"
        )
