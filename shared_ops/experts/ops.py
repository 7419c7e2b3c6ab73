"""The experts' public functions: checks, allocation and dispatch."""

from torch import Tensor

from shared_ops.experts import reference
from shared_ops.experts.backends import ROUTED_EXPERTS
from shared_ops.experts.call import QUANTIZED_FORMATS, ExpertsCall, Weights
from shared_ops.runtime.checks import (
    INDEX_DTYPES,
    check_choice,
    check_is_tensor,
    check_positive,
    check_tensor,
)
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.replay import replayed
from shared_ops.runtime.torch_ops import opaque_op


@forward_only
@replayed
def routed_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, expert_weights: Tensor,
    *, weight_format: str = "plain", gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None, limit: float | None = None, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """The weighted sum of each token's experts, `down · (silu(gate · x) * (up · x))`.

    Args:
        x: `[tokens, hidden]`, as is the result. Weights are scaled, then rounded to its dtype.
        gate_up: `[experts, 2 · inner, hidden]`: the gate's rows, then the up projection's.
        down: `[experts, hidden, inner]`.
        expert_ids: int32 or int64 `[tokens, topk]`. A negative one is skipped, and one past the
            last expert gives its token NaN.
        expert_weights: `[tokens, topk]`.
        weight_format: "plain" for x's dtype, or one of `dequantize_weight`'s.
        gate_up_scales, down_scales: As for `dequantize_weight`. Their blocks may differ.
        limit: Caps the gate above, and the up projection on both sides.
        backend: A backend's name, or None for the fastest that supports the call.
    """
    check_tensor("x", x, ("tokens", "hidden"), FLOAT_DTYPES)
    tokens, hidden = x.shape
    check_choice("weight_format", weight_format, ("plain", *QUANTIZED_FORMATS))
    first = Weights(gate_up, gate_up_scales, weight_format)
    first.check("gate_up", ("experts", "2 · inner", "hidden"), x)
    second = Weights(down, down_scales, weight_format)
    second.check("down", (gate_up.shape[0], hidden, "inner"), x)
    if first.columns != hidden or gate_up.shape[1] != 2 * second.columns:
        raise ValueError(
            f"gate_up must hold matrices of [{2 * second.columns}, {hidden}], to suit down and x; "
            f"got [{gate_up.shape[1]}, {first.columns}]"
        )
    check_tensor("expert_ids", expert_ids, (tokens, "topk"), INDEX_DTYPES, x.device)
    if expert_ids.shape[1] == 0:
        raise ValueError("expert_ids must have at least one column")
    check_tensor("expert_weights", expert_weights, tuple(expert_ids.shape), FLOAT_DTYPES, x.device)
    if limit is not None:
        check_positive("limit", limit)
        limit = float(limit)
    out = x.new_empty(x.shape)
    weights = gate_up, gate_up_scales, down, down_scales, weight_format
    _routed_experts(x, *weights, expert_ids, expert_weights, limit, out, backend)
    return out


@opaque_op("routed_experts", mutates=("out",))
def _routed_experts(
    x: Tensor, gate_up: Tensor, gate_up_scales: Tensor | None,
    down: Tensor, down_scales: Tensor | None, weight_format: str,
    expert_ids: Tensor, expert_weights: Tensor, limit: float | None, out: Tensor,
    backend: str | None,
) -> None:  # fmt: skip
    run = ROUTED_EXPERTS.select(backend, x.device, x.dtype, experts=len(gate_up))
    if out.numel():
        first = Weights(gate_up, gate_up_scales, weight_format)
        second = Weights(down, down_scales, weight_format)
        run(ExpertsCall(x, first, second, expert_ids, expert_weights, limit, out))


def dequantize_weight(values: Tensor, scales: Tensor, weight_format: str) -> Tensor:
    """Quantised matrices as float32 `[..., rows, columns]`, in plain PyTorch, for use at load time.

    Args:
        values: For "fp8_block", e4m3 or its bytes `[..., rows, columns]`. For "mxfp4", bytes
            `[..., rows, columns / 2]` of two e2m1 values, the even column in the low bits.
        scales: float32, or e8m0 or its bytes, `[..., row blocks, column blocks]`. A block's sides
            are powers of two that divide the matrix: for "mxfp4", 1 and 32.
        weight_format: "fp8_block" or "mxfp4".
    """
    check_choice("weight_format", weight_format, QUANTIZED_FORMATS)
    check_is_tensor("values", values)
    weights = Weights(values, scales, weight_format)
    weights.check("values", (*values.shape[:-2], "rows", "columns"), values)
    return reference.dequantized(weights)
