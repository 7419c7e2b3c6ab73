"""The `triton` backend of rope."""

from functools import cache

from shared_ops.rope import tuning
from shared_ops.rope.call import NormRope, RopeCall
from shared_ops.rope.kernels.rope import KernelSteps, rope_heads
from shared_ops.runtime.arithmetic import cdiv
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.launch import Launcher


def kernel_steps(steps: NormRope) -> KernelSteps:
    weight, eps, cos, sin = steps
    weight = None if weight is None else dense_rows(weight)
    if cos is None or sin is None:
        return KernelSteps(weight, eps, None, None)
    return KernelSteps(weight, eps, cos, sin, len(cos), *cos.stride(), *sin.stride())


@cache
def _launcher(heads: int, dim: int, pairs: int, inverse: bool, in_place: bool) -> Launcher:
    shapes = {"HEADS": heads, "DIM": dim, "PAIRS": pairs}
    return Launcher(rope_heads, **shapes, INVERSE=inverse, IN_PLACE=in_place, **tuning.tile(dim))


def apply_rope(call: RopeCall) -> None:
    x, out = dense_rows(call.x), call.out
    tokens, heads, dim = x.shape
    launch = _launcher(heads, dim, call.steps.pairs, call.inverse, x.data_ptr() == out.data_ptr())
    launch(
        (cdiv(tokens * heads, tuning.tile(dim)["BLOCK_R"]),),
        *(x, dense_rows(call.positions), kernel_steps(call.steps), out, tokens * heads),
        *x.stride()[:2],
        *out.stride()[:2],
    )
