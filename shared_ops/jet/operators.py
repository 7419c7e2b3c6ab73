"""The three steps of a Jet layer as separate operators. `jet_core` runs them fused."""

import math

import torch

from shared_ops.jet.backends import DYNAMIC_CONV, GATED_DELTA_RULE, GATED_RMS_NORM
from shared_ops.jet.batch import SequenceBatch
from shared_ops.runtime.checks import check_dense_rows, check_tensor
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.torch_ops import opaque_op


@forward_only
def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    *,
    cu_seqlens: torch.Tensor,
    state_slots: torch.Tensor,
    has_state: torch.Tensor,
    backend: str | None = None,
) -> torch.Tensor:
    """Run each sequence's tokens through its state, which is updated in place.

    Per token and head, with q and k scaled to unit length:

        S = exp(g) S;  S += beta (v − S k) kᵀ;  out = S q / sqrt(K)

    q, k: [tokens, heads, K]; v and the result: [tokens, heads, V]; g (at most 0), beta:
    [tokens, heads]; state: a pool [slots, heads, V, K]. `SequenceBatch` explains the rest.
    """
    check_tensor("q", q, ("tokens", "heads", "K"), FLOAT_DTYPES)
    tokens, heads, key_dim = q.shape
    device, same = q.device, (q.dtype,)
    check_tensor("k", k, (tokens, heads, key_dim), same, device)
    check_tensor("v", v, (tokens, heads, "V"), same, device)
    check_tensor("g", g, (tokens, heads), FLOAT_DTYPES, device)
    check_tensor("beta", beta, (tokens, heads), FLOAT_DTYPES, device)
    check_state(state, (heads, v.shape[2], key_dim), device)
    SequenceBatch(cu_seqlens, state_slots, has_state).check(device)
    out = v.new_empty(v.shape)
    _gated_delta_rule(q, k, v, g, beta, state, cu_seqlens, state_slots, has_state, out, backend)
    return out


@opaque_op("gated_delta_rule", mutates=("state", "out"))
def _gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    cu_seqlens: torch.Tensor,
    state_slots: torch.Tensor,
    has_state: torch.Tensor,
    out: torch.Tensor,
    backend: str | None,
) -> None:
    run = GATED_DELTA_RULE.select(
        backend, q.device, q.dtype, key_dim=q.shape[2], value_dim=v.shape[2]
    )
    run(q, k, v, g, beta, state, SequenceBatch(cu_seqlens, state_slots, has_state), out)


@forward_only
def dynamic_conv(
    x: torch.Tensor,
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    state: torch.Tensor,
    *,
    cu_seqlens: torch.Tensor,
    state_slots: torch.Tensor,
    has_state: torch.Tensor,
    backend: str | None = None,
) -> torch.Tensor:
    """A causal convolution whose W taps per channel are generated anew for each token.

        taps = (silu(features[t]) @ weight.T + bias).view(channels, W)
        out[t, c] = silu(Σ_w taps[c, w] · x[t − W + 1 + w, c])

    x and the result: [tokens, channels]; features: [tokens, R]; weight: [channels · W, R]; bias:
    [channels · W]. state is a pool [slots, channels, W − 1], with any strides, of each sequence's
    last inputs, oldest first; it is updated in place. `SequenceBatch` explains the rest.
    """
    check_tensor("x", x, ("tokens", "channels"), FLOAT_DTYPES)
    tokens, channels = x.shape
    device, same = x.device, (x.dtype,)
    check_tensor("features", features, (tokens, "R"), same, device)
    check_tensor("state", state, ("slots", channels, "W - 1"), FLOAT_DTYPES, device)
    taps = channels * (state.shape[2] + 1)
    check_tensor("weight", weight, (taps, features.shape[1]), same, device)
    check_tensor("bias", bias, (taps,), FLOAT_DTYPES, device)
    if weight.numel() == 0:
        raise ValueError(f"weight must not be empty; got shape {list(weight.shape)}")
    SequenceBatch(cu_seqlens, state_slots, has_state).check(device)
    out = x.new_empty(x.shape)
    _dynamic_conv(
        x, features, weight, bias, state, cu_seqlens, state_slots, has_state, out, backend
    )
    return out


@opaque_op("dynamic_conv", mutates=("state", "out"))
def _dynamic_conv(
    x: torch.Tensor,
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    state: torch.Tensor,
    cu_seqlens: torch.Tensor,
    state_slots: torch.Tensor,
    has_state: torch.Tensor,
    out: torch.Tensor,
    backend: str | None,
) -> None:
    run = DYNAMIC_CONV.select(backend, x.device, x.dtype, conv_size=state.shape[2] + 1)
    run(x, features, weight, bias, state, SequenceBatch(cu_seqlens, state_slots, has_state), out)


@forward_only
def gated_rms_norm(
    x: torch.Tensor,
    gate: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-5,
    *,
    backend: str | None = None,
) -> torch.Tensor:
    """rmsnorm(x) · weight · silu(gate), per head. x, gate: [tokens, heads, V]; weight: [V]."""
    check_tensor("x", x, ("tokens", "heads", "V"), FLOAT_DTYPES)
    check_tensor("gate", gate, tuple(x.shape), (x.dtype,), x.device)
    check_tensor("weight", weight, (x.shape[2],), FLOAT_DTYPES, x.device)
    check_eps(eps)
    out = x.new_empty(x.shape)
    _gated_rms_norm(x, gate, weight, float(eps), out, backend)
    return out


@opaque_op("gated_rms_norm", mutates=("out",))
def _gated_rms_norm(
    x: torch.Tensor,
    gate: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    out: torch.Tensor,
    backend: str | None,
) -> None:
    GATED_RMS_NORM.select(backend, x.device, x.dtype)(x, gate, weight, eps, out)


def check_state(
    state: torch.Tensor, shape: tuple[int | str, int | str, int | str], device: torch.device
) -> None:
    check_tensor("state", state, ("slots", *shape), FLOAT_DTYPES, device)
    check_dense_rows("state", state)
    if 0 in state.shape[1:]:
        raise ValueError(f"state must have heads, V and K of at least 1; got {list(state.shape)}")


def check_eps(eps: float) -> None:
    if isinstance(eps, bool) or not isinstance(eps, int | float):
        raise TypeError(f"eps must be a number; got {type(eps).__name__}")
    if not 0 < eps < math.inf:
        raise ValueError(f"eps must be positive; got {eps}")
