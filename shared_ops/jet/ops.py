"""The three steps of a Jet layer, `jet_core`, which fuses them, and two fused projections."""

import math

import torch
from torch import Tensor

from shared_ops.jet import backends, tuning
from shared_ops.jet.call import (
    ConvCall,
    CoreCall,
    DeltaRuleCall,
    JetWeights,
    ProjectionCall,
    SequenceBatch,
    projection_layout,
)
from shared_ops.runtime.checks import (
    check_dense_rows,
    check_flag,
    check_not_empty,
    check_positive,
    check_tensor,
)
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.replay import replayed
from shared_ops.runtime.torch_ops import opaque_op


@forward_only
@replayed
def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor,
    *, cu_seqlens: Tensor, state_slots: Tensor, has_state: Tensor, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """Run each sequence's tokens through its state. Per head, with q and k scaled to unit length:

        S = exp(g) S;  S += beta (v − S k) kᵀ;  out = S q / sqrt(K)

    Args:
        q, k: `[tokens, heads, K]`.
        v: `[tokens, heads, V]`, as is the result.
        g: `[tokens, heads]`, the log of the decay: at most 0.
        beta: `[tokens, heads]`, the strength of each write: from 0 to 1.
        state: A pool `[slots, heads, V, K]`, which is updated in place.
        cu_seqlens, state_slots, has_state: The batch, as in `shared_ops.jet.SequenceBatch`.
        backend: A backend's name, or None for the fastest that supports the call.
    """
    check_tensor("q", q, ("tokens", "heads", "K"), FLOAT_DTYPES)
    tokens, heads, key_dim = q.shape
    device, same = q.device, (q.dtype,)
    check_tensor("k", k, (tokens, heads, key_dim), same, device)
    check_tensor("v", v, (tokens, heads, "V"), same, device)
    check_tensor("g", g, (tokens, heads), FLOAT_DTYPES, device)
    check_tensor("beta", beta, (tokens, heads), FLOAT_DTYPES, device)
    _check_state(state, (heads, v.shape[2], key_dim), device)
    SequenceBatch(cu_seqlens, state_slots, has_state).check(device)
    out = v.new_empty(v.shape)
    _gated_delta_rule(q, k, v, g, beta, state, cu_seqlens, state_slots, has_state, out, backend)
    return out


@opaque_op("gated_delta_rule", mutates=("state", "out"))
def _gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor,
    cu_seqlens: Tensor, state_slots: Tensor, has_state: Tensor, out: Tensor, backend: str | None,
) -> None:  # fmt: skip
    run = backends.GATED_DELTA_RULE.select(
        backend, q.device, q.dtype, key_dim=q.shape[2], value_dim=v.shape[2]
    )
    batch = SequenceBatch(cu_seqlens, state_slots, has_state)
    run(DeltaRuleCall(q, k, v, g, beta, state, batch, out))


@forward_only
@replayed
def dynamic_conv(
    x: Tensor, features: Tensor, weight: Tensor, bias: Tensor, state: Tensor,
    *, cu_seqlens: Tensor, state_slots: Tensor, has_state: Tensor, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """A causal convolution whose W taps per channel are generated anew for each token.

        taps = (silu(features[t]) @ weight.T + bias).view(channels, W)
        out[t, c] = silu(Σ_w taps[c, w] · x[t − W + 1 + w, c])

    Args:
        x: `[tokens, channels]`, as is the result.
        features: `[tokens, R]`, the tap generator's hidden values before their silu.
        weight, bias: `[channels · W, R]` and `[channels · W]`, the generator's last layer.
        state: A pool `[slots, channels, W − 1]`, with any strides, of each sequence's last inputs,
            oldest first. It is updated in place.
        cu_seqlens, state_slots, has_state: The batch, as in `shared_ops.jet.SequenceBatch`.
        backend: A backend's name, or None for the fastest that supports the call.
    """
    check_tensor("x", x, ("tokens", "channels"), FLOAT_DTYPES)
    tokens, channels = x.shape
    device, same = x.device, (x.dtype,)
    check_tensor("features", features, (tokens, "R"), same, device)
    check_tensor("state", state, ("slots", channels, "W - 1"), FLOAT_DTYPES, device)
    taps = channels * (state.shape[2] + 1)
    check_tensor("weight", weight, (taps, features.shape[1]), same, device)
    check_tensor("bias", bias, (taps,), FLOAT_DTYPES, device)
    check_not_empty("weight", weight)
    SequenceBatch(cu_seqlens, state_slots, has_state).check(device)
    out = x.new_empty(x.shape)
    _conv(x, features, weight, bias, state, cu_seqlens, state_slots, has_state, out, backend)
    return out


@opaque_op("dynamic_conv", mutates=("state", "out"))
def _conv(
    x: Tensor, features: Tensor, weight: Tensor, bias: Tensor, state: Tensor,
    cu_seqlens: Tensor, state_slots: Tensor, has_state: Tensor, out: Tensor, backend: str | None,
) -> None:  # fmt: skip
    run = backends.DYNAMIC_CONV.select(backend, x.device, x.dtype, conv_size=state.shape[2] + 1)
    batch = SequenceBatch(cu_seqlens, state_slots, has_state)
    run(ConvCall(x, features, weight, bias, state, batch, out))


@forward_only
@replayed
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-5, *, backend: str | None = None
) -> Tensor:
    """`rmsnorm(x) · weight · silu(gate)`, for each head.

    Args:
        x, gate: `[tokens, heads, V]`, as is the result.
        weight: `[V]`, which all heads share.
        eps: Added to the mean square.
        backend: A backend's name, or None for the fastest that supports the call.
    """
    check_tensor("x", x, ("tokens", "heads", "V"), FLOAT_DTYPES)
    check_tensor("gate", gate, tuple(x.shape), (x.dtype,), x.device)
    check_tensor("weight", weight, (x.shape[2],), FLOAT_DTYPES, x.device)
    check_positive("eps", eps)
    out = x.new_empty(x.shape)
    _gated_rms_norm(x, gate, weight, float(eps), out, backend)
    return out


@opaque_op("gated_rms_norm", mutates=("out",))
def _gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor, backend: str | None
) -> None:
    backends.GATED_RMS_NORM.select(backend, x.device, x.dtype)(x, gate, weight, eps, out)


@forward_only
@replayed
def jet_core(
    projected: Tensor, weights: JetWeights, conv_state: Tensor, state: Tensor, batch: SequenceBatch,
    *, out: Tensor | None = None, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """The activations, `dynamic_conv`, `gated_delta_rule` and `gated_rms_norm` together.

    Args:
        projected: `[tokens, width]`, with the columns of `projection_layout`.
        weights: The layer's other parameters.
        conv_state, state: The pools of `dynamic_conv` and `gated_delta_rule`, updated in place.
        batch: Each sequence's tokens and slot.
        out: Where to put the result, `[tokens, heads · V]`. It may overlap no other argument.
        backend: A backend's name, or None for the fastest that supports the call.
    """
    check_tensor("projected", projected, ("tokens", "width"), FLOAT_DTYPES)
    device, same = projected.device, (projected.dtype,)
    _check_state(state, ("heads", "V", "K"), device)
    slots, heads, value_dim, _ = state.shape
    tokens, channels = projected.shape[0], heads * value_dim
    check_tensor("conv_state", conv_state, (slots, channels, "W - 1"), FLOAT_DTYPES, device)
    taps = channels * (conv_state.shape[2] + 1)
    check_tensor("taps_weight", weights.taps_weight, (taps, "R"), same, device)
    check_not_empty("taps_weight", weights.taps_weight)
    check_tensor("taps_bias", weights.taps_bias, (taps,), FLOAT_DTYPES, device)
    check_tensor("a_log", weights.a_log, (heads,), FLOAT_DTYPES, device)
    check_tensor("dt_bias", weights.dt_bias, (heads,), FLOAT_DTYPES, device)
    check_tensor("norm_weight", weights.norm_weight, (value_dim,), FLOAT_DTYPES, device)
    check_positive("eps", weights.norm_eps)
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
    projected: Tensor, taps_weight: Tensor, taps_bias: Tensor, a_log: Tensor, dt_bias: Tensor,
    norm_weight: Tensor, norm_eps: float, conv_state: Tensor, state: Tensor,
    cu_seqlens: Tensor, state_slots: Tensor, has_state: Tensor, num_decodes: int,
    out: Tensor, backend: str | None,
) -> None:  # fmt: skip
    _, heads, value_dim, key_dim = state.shape
    layout = projection_layout(heads, key_dim, value_dim, taps_weight.shape[1])
    if projected.shape[1] != layout.width:
        raise ValueError(f"projected must be {layout.width} wide; got {projected.shape[1]}")
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "conv_size": conv_state.shape[2] + 1}
    run = backends.JET_CORE.select(backend, projected.device, projected.dtype, **sizes)
    weights = JetWeights(taps_weight, taps_bias, a_log, dt_bias, norm_weight, float(norm_eps))
    batch = SequenceBatch(cu_seqlens, state_slots, has_state, num_decodes)
    run(CoreCall(projected, layout, weights, conv_state, state, batch, out))


@forward_only
@replayed
def project_token(
    x: Tensor, weight: Tensor, *, norm_weight: Tensor | None = None, eps: float = 1e-6,
    gated: bool = False, addend: Tensor | None = None, constant_weights: bool = False,
    backend: str | None = None,
) -> Tensor:  # fmt: skip
    """A linear layer for one token, with the steps around it. The result is `[1, outputs]`.

    Args:
        x: `[1, inputs]`.
        weight: `[outputs, inputs]`, with dense rows.
        norm_weight: `[inputs]`, dense. If given, x first becomes `rmsnorm(x) · norm_weight`.
        eps: That norm's.
        gated: Whether `weight` is twice as long and the product a SwiGLU, as in `fused_swiglu`.
        addend: `[1, outputs]`, a bias or a residual that is added last.
        constant_weights: Whether no kernel that may still be running writes `weight` or
            `norm_weight`. `hopper` needs that, since it reads them before earlier kernels end.
        backend: A backend's name, or None for the fastest that supports the call.
    """
    check_tensor("x", x, (1, "inputs"), FLOAT_DTYPES)
    inputs, same = x.shape[1], (x.dtype,)
    check_tensor("weight", weight, ("outputs", inputs), same, x.device)
    check_not_empty("weight", weight)
    check_dense_rows("weight", weight)
    check_flag("gated", gated)
    check_flag("constant_weights", constant_weights)
    if gated:
        _check_swiglu_weight(weight)
    outputs = weight.shape[0] // 2 if gated else weight.shape[0]
    if norm_weight is not None:
        check_tensor("norm_weight", norm_weight, (inputs,), FLOAT_DTYPES, x.device)
        check_dense_rows("norm_weight", norm_weight)
    check_positive("eps", eps)
    if addend is not None:
        check_tensor("addend", addend, (1, outputs), FLOAT_DTYPES, x.device)
    out = x.new_empty(1, outputs)
    _project_token(
        x, weight, norm_weight, float(eps), addend, gated, constant_weights, out, backend
    )
    return out


@opaque_op("project_token", mutates=("out",))
def _project_token(
    x: Tensor, weight: Tensor, norm_weight: Tensor | None, eps: float, addend: Tensor | None,
    gated: bool, constant_weights: bool, out: Tensor, backend: str | None,
) -> None:  # fmt: skip
    traits = {"inputs": x.shape[1], "constant_weights": constant_weights}
    run = backends.PROJECT_TOKEN.select(backend, x.device, x.dtype, **traits)
    run(ProjectionCall(x, weight, norm_weight, eps, addend, gated, out))


@forward_only
def fused_swiglu(x: Tensor, weight: Tensor, *, backend: str | None = None) -> Tensor:
    """`silu(x · gateᵀ) * (x · upᵀ)`, `[tokens, inner]`, without storing the two projections.

    Args:
        x: `[tokens, hidden]`.
        weight: `[2 · inner, hidden]`: the gate's rows, then the up projection's.
        backend: A backend's name, or None for the fastest that supports the call.
    """
    _check_swiglu_weight(weight)
    check_tensor("x", x, ("tokens", weight.shape[1]), (weight.dtype,), weight.device)
    out = x.new_empty(x.shape[0], weight.shape[0] // 2)
    _fused_swiglu(x, weight, out, backend)
    return out


@opaque_op("fused_swiglu", mutates=("out",))
def _fused_swiglu(x: Tensor, weight: Tensor, out: Tensor, backend: str | None) -> None:
    traits = backends.swiglu_traits(weight)
    backends.FUSED_SWIGLU.select(backend, x.device, x.dtype, **traits)(x, weight, out)


def prepare_swiglu(weight: Tensor) -> float:
    """Compile `fused_swiglu`, and return the fewest tokens at which it beats separate layers.

    That is infinite where it would not get its kernel.

    Args:
        weight: As for `fused_swiglu`. One that it would refuse also gives infinity.
    """
    if weight.dim() != 2 or not weight.numel():
        return math.inf
    operator, traits = backends.FUSED_SWIGLU, backends.swiglu_traits(weight)
    if operator.support(weight.device, weight.dtype, **traits)["hopper"]:
        return math.inf
    if operator.choose(None, weight.device, weight.dtype, **traits).name != "hopper":
        return math.inf
    from shared_ops.jet.hopper import compile_swiglu  # imports Gluon

    compile_swiglu(weight)
    return tuning.least_swiglu_tokens(gpu_of(weight.device), len(weight) // 2)


def _check_swiglu_weight(weight: Tensor) -> None:
    check_tensor("weight", weight, ("2 · inner", "hidden"), FLOAT_DTYPES)
    check_not_empty("weight", weight)
    if weight.shape[0] % 2:
        raise ValueError(f"weight must have as many up rows as gate rows; got {len(weight)} in all")


def _check_state(state: Tensor, shape: tuple[int | str, ...], device: torch.device) -> None:
    check_tensor("state", state, ("slots", *shape), FLOAT_DTYPES, device)
    check_dense_rows("state", state)
    if 0 in state.shape[1:]:
        raise ValueError(f"state must have heads, V and K of at least 1; got {list(state.shape)}")
