"""Rope's public function: checks, allocation and dispatch."""

from torch import Tensor

from shared_ops.rope.backends import APPLY_ROPE
from shared_ops.rope.call import NormRope, RopeCall, check_rope
from shared_ops.runtime.checks import (
    INDEX_DTYPES,
    check_flag,
    check_positive,
    check_tensor,
    output_like,
)
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.replay import replayed
from shared_ops.runtime.torch_ops import opaque_op


@forward_only
@replayed
def apply_rope(
    x: Tensor, positions: Tensor, rope: tuple[Tensor, ...],
    *, inverse: bool = False, norm_eps: float | None = None, norm_weight: Tensor | None = None,
    out: Tensor | None = None, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """Turn adjacent pairs of each head's last channels, after an RMS norm if one is asked for.

    Args:
        x: `[tokens, heads, dim]`, as is the result.
        positions: int32 or int64 `[tokens]`. A negative one is padding, and gives zeros. One past
            the tables gives NaN.
        rope: The cosines and the sines, each `[positions, pairs]` with any strides.
        inverse: Turn the other way, which undoes rope.
        norm_eps: If given, each head is normed first, with this added to its mean square.
        norm_weight: `[dim]`, which multiplies the normed head. It needs `norm_eps`.
        out: Where to put the result. It may be `x` itself.
        backend: A backend's name, or None for the fastest that supports the call.
    """
    check_tensor("x", x, ("tokens", "heads", "dim"), FLOAT_DTYPES)
    check_tensor("positions", positions, (x.shape[0],), INDEX_DTYPES, x.device)
    check_rope(rope, x.shape[2], x.device)
    check_flag("inverse", inverse)
    if norm_eps is not None:
        check_positive("norm_eps", norm_eps)
        norm_eps = float(norm_eps)
    if norm_weight is not None:
        check_tensor("norm_weight", norm_weight, (x.shape[2],), FLOAT_DTYPES, x.device)
        if norm_eps is None:
            raise ValueError("norm_weight needs norm_eps, which turns the norm on")
    out = output_like(out, x)
    cos, sin = rope
    _apply_rope(x, positions, norm_weight, norm_eps, cos, sin, inverse, out, backend)
    return out


@opaque_op("apply_rope", mutates=("out",), in_place=("x",))
def _apply_rope(
    x: Tensor, positions: Tensor, norm_weight: Tensor | None, norm_eps: float | None,
    cos: Tensor, sin: Tensor, inverse: bool, out: Tensor, backend: str | None,
) -> None:  # fmt: skip
    run = APPLY_ROPE.select(backend, x.device, x.dtype, dim=x.shape[2])
    if x.numel():
        run(RopeCall(x, positions, NormRope(norm_weight, norm_eps, cos, sin), inverse, out))
