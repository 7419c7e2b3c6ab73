"""The Jet operators in plain PyTorch. They compute in float32, a bounded piece at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shared_ops.jet.call import ConvCall, CoreCall, DeltaRuleCall, ProjectionCall
from shared_ops.runtime.torch_helpers import initial_state, pieces, rms_norm, unit_length

_CHUNK = 64  # tokens that the delta rule solves together
_PIECE = 256  # tokens whose taps, or other float32 copies, exist at once
_MLP_PIECE = 1024  # tokens, and rows of the weight


def _delta_chunk(inputs: tuple[Tensor, ...], state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the new state after some tokens' q, k, v, g and beta."""
    q, k, v, g, beta = (x.transpose(0, 1).float() for x in inputs)  # heads first
    q, k, beta = unit_length(q) * q.shape[-1] ** -0.5, unit_length(k), beta[..., None]
    # between[t, s] is the decay after token s up to token t. Summing each span apart, instead of
    # subtracting running sums, keeps one huge g from blurring the spans that do not contain it.
    between = g[..., None].expand(-1, -1, g.shape[-1]).tril(-1).cumsum(-2).exp().tril()
    since_start = g.cumsum(-1).exp()[..., None]
    # A token writes what the state, earlier writes of this chunk included, does not yet predict.
    writes = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT),
        beta * (v - since_start * (k @ state.mT)),
        upper=False,
        unitriangular=True,
    )
    out = since_start * (q @ state.mT) + (between * (q @ k.mT)) @ writes
    state = since_start[:, -1:] * state + writes.mT @ (between[:, -1, :, None] * k)
    return out.transpose(0, 1), state


def _convolve(
    x: Tensor, features: Tensor, weight: Tensor, bias: Tensor, window: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the new window, [channels, W − 1], after some tokens."""
    channels, kept = window.shape
    taps = F.linear(F.silu(features.float()), weight, bias).view(-1, channels, kept + 1)
    inputs = torch.cat([window.T, x.float()])
    return F.silu((taps * inputs.unfold(0, kept + 1, 1)).sum(-1)), inputs[len(x) :].T


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x, weight, eps) * F.silu(gate.float())


def gated_delta_rule(call: DeltaRuleCall) -> None:
    q, k, v, g, beta, pool, batch, out = call
    batch.check_values(len(q), len(pool))
    out.zero_()
    for rows, slot, resumes in batch.live_sequences():
        state = initial_state(pool, slot, resumes)
        for chunk in pieces(rows, _CHUNK):
            out[chunk], state = _delta_chunk(tuple(x[chunk] for x in (q, k, v, g, beta)), state)
        pool[slot] = state


def dynamic_conv(call: ConvCall) -> None:
    x, features, weight, bias, pool, batch, out = call
    batch.check_values(len(x), len(pool))
    out.zero_()
    weight, bias = weight.float(), bias.float()
    for rows, slot, resumes in batch.live_sequences():
        window = initial_state(pool, slot, resumes)
        for piece in pieces(rows, _PIECE):
            out[piece], window = _convolve(x[piece], features[piece], weight, bias, window)
        pool[slot] = window


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    for piece in pieces(slice(0, len(x)), _PIECE):
        out[piece] = _gated_norm(x[piece], gate[piece], weight, eps)


def jet_core(call: CoreCall) -> None:
    projected, layout, weights, windows, states, batch, out = call
    batch.check_values(len(projected), len(states))
    out.zero_()
    taps_weight, taps_bias, a_log, dt_bias, norm_weight = (x.float() for x in weights[:-1])
    by_head = (states.shape[1], -1)
    for rows, slot, resumes in batch.live_sequences():
        window, state = initial_state(windows, slot, resumes), initial_state(states, slot, resumes)
        for chunk in pieces(rows, _CHUNK):
            q, k, x, gate, features, decay, beta = layout.split(projected[chunk].float())
            v, window = _convolve(x, features, taps_weight, taps_bias, window)
            q, k, v, gate = (y.unflatten(1, by_head) for y in (F.silu(q), F.silu(k), v, gate))
            g = -a_log.exp() * F.softplus(decay + dt_bias)
            mixed, state = _delta_chunk((q, k, v, g, beta.sigmoid()), state)
            out[chunk] = _gated_norm(mixed, gate, norm_weight, weights.norm_eps).flatten(1)
        windows[slot], states[slot] = window, state


def project_token(call: ProjectionCall) -> None:
    x, weight, norm_weight, eps, addend, gated, out = call
    x = x.float() if norm_weight is None else rms_norm(x, norm_weight, eps)
    result = torch.cat([F.linear(x, rows.float()) for rows in weight.split(_MLP_PIECE)], 1)
    if gated:
        gate, up = result.chunk(2, 1)
        result = F.silu(gate) * up
    out.copy_(result if addend is None else result + addend)


def fused_swiglu(x: Tensor, weight: Tensor, out: Tensor) -> None:
    for columns in pieces(slice(0, out.shape[1]), _MLP_PIECE):
        gate, up = (half[columns].float() for half in weight.chunk(2))
        for rows in pieces(slice(0, len(x)), _MLP_PIECE):
            inputs = x[rows].float()
            out[rows, columns] = F.silu(F.linear(inputs, gate)) * F.linear(inputs, up)
