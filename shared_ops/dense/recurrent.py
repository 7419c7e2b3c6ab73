"""The three steps of Kimi-style linear attention (KDA). They compute in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shared_ops.jet.call import SequenceBatch
from shared_ops.runtime.checks import check_positive, check_tensor
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.torch_helpers import initial_state, pieces, rms_norm, unit_length

_CHUNK = 16  # tokens that the delta rule solves together: each pair has a decay for every channel
_PIECE = 256  # tokens that are convolved at once


def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, batch: SequenceBatch, bias: Tensor | None = None
) -> Tensor:
    """`out[t, c] = silu(bias[c] + Σ_w weight[c, w] · x[t − W + 1 + w, c])`.

    Args:
        x: `[tokens, channels]`, as is the result.
        weight: `[channels, W]`.
        state: A pool `[slots, channels, W − 1]`, with any strides, of each sequence's last inputs,
            oldest first. It is updated in place.
        batch: Each sequence's tokens and slot.
        bias: `[channels]`.
    """
    check_tensor("x", x, ("tokens", "channels"), FLOAT_DTYPES)
    check_tensor("weight", weight, (x.shape[1], "W"), FLOAT_DTYPES, x.device)
    channels, taps = weight.shape
    if bias is not None:
        check_tensor("bias", bias, (channels,), FLOAT_DTYPES, x.device)
    _check_state(state, (channels, taps - 1), batch, x)
    out = x.new_zeros(x.shape)
    for rows, slot, resumes in batch.live_sequences():
        window = initial_state(state, slot, resumes).T
        for piece in pieces(rows, _PIECE):
            inputs = torch.cat([window, x[piece].float()])
            sums = (inputs.unfold(0, taps, 1) * weight).sum(-1)
            out[piece], window = F.silu(sums if bias is None else sums + bias), inputs[len(sums) :]
        state[slot] = window.T
    return out


def channel_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, batch: SequenceBatch
) -> Tensor:
    """`gated_delta_rule` with a decay for each key channel. With q and k scaled to unit length:

        S = S diag(exp(g));  S += beta (v − S k) kᵀ;  out = S q / sqrt(K)

    Args:
        q, k: `[tokens, heads, K]`.
        v: `[tokens, heads, V]`, as is the result.
        g: `[tokens, heads, K]`, the log of the decay: at most 0.
        beta: `[tokens, heads]`, the strength of each write: from 0 to 1.
        state: A pool `[slots, heads, V, K]`, with any strides. It is updated in place.
        batch: Each sequence's tokens and slot.
    """
    check_tensor("q", q, ("tokens", "heads", "K"), FLOAT_DTYPES)
    tokens, heads, key_dim = q.shape
    check_tensor("k", k, (tokens, heads, key_dim), FLOAT_DTYPES, q.device)
    check_tensor("v", v, (tokens, heads, "V"), FLOAT_DTYPES, q.device)
    check_tensor("g", g, (tokens, heads, key_dim), FLOAT_DTYPES, q.device)
    check_tensor("beta", beta, (tokens, heads), FLOAT_DTYPES, q.device)
    _check_state(state, (heads, v.shape[2], key_dim), batch, q)
    out = v.new_zeros(v.shape)
    for rows, slot, resumes in batch.live_sequences():
        current = initial_state(state, slot, resumes)
        for chunk in pieces(rows, _CHUNK):
            out[chunk], current = _delta_chunk([x[chunk] for x in (q, k, v, g, beta)], current)
        state[slot] = current
    return out


def sigmoid_gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`rmsnorm(x) · weight · sigmoid(gate)`, for each head.

    Args:
        x, gate: `[tokens, heads, V]`, as is the result.
        weight: `[V]`, which all heads share.
        eps: Added to the mean square.
    """
    check_tensor("x", x, ("tokens", "heads", "V"), FLOAT_DTYPES)
    check_tensor("gate", gate, tuple(x.shape), FLOAT_DTYPES, x.device)
    check_tensor("weight", weight, (x.shape[2],), FLOAT_DTYPES, x.device)
    check_positive("eps", eps)
    return (rms_norm(x, weight, eps) * gate.float().sigmoid()).to(x.dtype)


def _check_state(state: Tensor, shape: tuple[int, ...], batch: SequenceBatch, x: Tensor) -> None:
    check_tensor("state", state, ("slots", *shape), FLOAT_DTYPES, x.device)
    batch.check(x.device)
    batch.check_values(len(x), len(state))


def _delta_chunk(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the new state after some tokens' q, k, v, g and beta."""
    q, k, v, g, beta = (x.transpose(0, 1).float() for x in inputs)  # heads first
    q, k, beta = unit_length(q) * q.shape[-1] ** -0.5, unit_length(k), beta[..., None]
    # faded[h, t, s] is key s after the decays up to token t. Each span is summed apart, since
    # dividing running products would overflow.
    earlier = g.new_ones(g.shape[1], g.shape[1], dtype=torch.bool).tril(-1)[..., None]
    faded = torch.where(earlier, g[:, :, None], 0).cumsum(1).exp() * k[:, None]
    since_start = g.cumsum(1).exp()
    writes = torch.linalg.solve_triangular(
        beta * (faded @ k[..., None])[..., 0],
        beta * (v - (since_start * k) @ state.mT),
        upper=False,
        unitriangular=True,
    )
    out = (since_start * q) @ state.mT + (faded @ q[..., None])[..., 0].tril() @ writes
    return out.transpose(0, 1), since_start[:, -1:] * state + writes.mT @ faded[:, -1]
