"""Everything between a Jet layer's input and output projections, as one operator."""

from typing import Any, NamedTuple

import torch

from shared_ops.jet.backends import JET_CORE
from shared_ops.jet.batch import SequenceBatch
from shared_ops.jet.layout import projection_layout
from shared_ops.jet.operators import check_eps, check_state
from shared_ops.runtime.checks import check_dense_rows, check_tensor
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.torch_ops import opaque_op


class JetWeights(NamedTuple):
    taps_weight: torch.Tensor  # [heads · V · W, R]
    taps_bias: torch.Tensor  # [heads · V · W]
    a_log: torch.Tensor  # [heads]
    dt_bias: torch.Tensor  # [heads]
    norm_weight: torch.Tensor  # [V]
    norm_eps: float


_WEIGHT_FIELDS = len(JetWeights._fields)


@forward_only
def jet_core(
    projected: torch.Tensor,
    weights: JetWeights,
    conv_state: torch.Tensor,
    state: torch.Tensor,
    batch: SequenceBatch,
    *,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """The activations, `dynamic_conv`, `gated_delta_rule` and `gated_rms_norm` together.

    `projected` is [tokens, width], with the columns of `projection_layout`. Both pools are updated
    in place. The result is [tokens, heads · V].
    """
    return _checked_core(projected, conv_state, state, out, backend, *weights, *batch)


def _checked_core(
    projected: torch.Tensor,
    conv_state: torch.Tensor,
    state: torch.Tensor,
    out: torch.Tensor | None,
    backend: str | None,
    *fields: Any,
) -> torch.Tensor:
    weights, batch = JetWeights(*fields[:_WEIGHT_FIELDS]), SequenceBatch(*fields[_WEIGHT_FIELDS:])
    check_tensor("projected", projected, ("tokens", "width"), FLOAT_DTYPES)
    device, same = projected.device, (projected.dtype,)
    check_state(state, ("heads", "V", "K"), device)
    slots, heads, value_dim, _ = state.shape
    tokens, channels = projected.shape[0], heads * value_dim
    check_tensor("conv_state", conv_state, (slots, channels, "W - 1"), FLOAT_DTYPES, device)
    taps = channels * (conv_state.shape[2] + 1)
    check_tensor("taps_weight", weights.taps_weight, (taps, "R"), same, device)
    check_tensor("taps_bias", weights.taps_bias, (taps,), FLOAT_DTYPES, device)
    check_tensor("a_log", weights.a_log, (heads,), FLOAT_DTYPES, device)
    check_tensor("dt_bias", weights.dt_bias, (heads,), FLOAT_DTYPES, device)
    check_tensor("norm_weight", weights.norm_weight, (value_dim,), FLOAT_DTYPES, device)
    check_eps(weights.norm_eps)
    batch.check(device)
    if out is None:
        out = projected.new_empty(tokens, channels)
    else:
        check_tensor("out", out, (tokens, channels), same, device)
        check_dense_rows("out", out)
    _jet_core(projected, *weights, conv_state, state, *batch, out, backend)
    return out


@opaque_op("jet_core", mutates=("conv_state", "state", "out"))
def _jet_core(
    projected: torch.Tensor,
    taps_weight: torch.Tensor,
    taps_bias: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    norm_weight: torch.Tensor,
    norm_eps: float,
    conv_state: torch.Tensor,
    state: torch.Tensor,
    cu_seqlens: torch.Tensor,
    state_slots: torch.Tensor,
    has_state: torch.Tensor,
    num_decodes: int,
    out: torch.Tensor,
    backend: str | None,
) -> None:
    _, heads, value_dim, key_dim = state.shape
    layout = projection_layout(heads, key_dim, value_dim, taps_weight.shape[1])
    if projected.shape[1] != layout.width:
        raise ValueError(f"projected must be {layout.width} wide; got {projected.shape[1]}")
    run = JET_CORE.select(
        backend,
        projected.device,
        projected.dtype,
        key_dim=key_dim,
        value_dim=value_dim,
        conv_size=conv_state.shape[2] + 1,
    )
    weights = JetWeights(taps_weight, taps_bias, a_log, dt_bias, norm_weight, float(norm_eps))
    batch = SequenceBatch(cu_seqlens, state_slots, has_state, num_decodes)
    run(projected, layout, weights, conv_state, state, batch, out)
