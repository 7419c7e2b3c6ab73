"""The Jet operators in plain PyTorch. They compute in float32, a bounded piece at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from shared_ops.jet.batch import SequenceBatch
from shared_ops.jet.core import JetWeights
from shared_ops.jet.layout import ProjectionLayout

_CHUNK = 64  # tokens that the delta rule solves together
_PIECE = 256  # tokens whose taps, or other float32 copies, exist at once


def _pieces(rows: slice, size: int) -> Iterator[slice]:
    return (slice(i, min(i + size, rows.stop)) for i in range(rows.start, rows.stop, size))


def _unit(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _delta_chunk(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs and the new state after some tokens. Every tensor has its heads first."""
    q, k, beta = _unit(q) * q.shape[-1] ** -0.5, _unit(k), beta[..., None]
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
    return out, since_start[:, -1:] * state + writes.mT @ (between[:, -1, :, None] * k)


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    batch: SequenceBatch,
    out: torch.Tensor,
) -> None:
    batch.check_values(len(q), len(state))
    out.zero_()
    for rows, slot, resumes in batch.live_sequences():
        current = (state[slot] if resumes else torch.zeros_like(state[slot])).float()
        for chunk in _pieces(rows, _CHUNK):
            q_, k_, v_, g_, beta_ = (x[chunk].transpose(0, 1).float() for x in (q, k, v, g, beta))
            outputs, current = _delta_chunk(q_, k_, v_, g_, beta_, current)
            out[chunk] = outputs.transpose(0, 1)
        state[slot] = current


def dynamic_conv(
    x: torch.Tensor,
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    state: torch.Tensor,
    batch: SequenceBatch,
    out: torch.Tensor,
) -> None:
    batch.check_values(len(x), len(state))
    out.zero_()
    _, channels, kept = state.shape
    weight, bias = weight.float(), bias.float()
    for rows, slot, resumes in batch.live_sequences():
        window = (state[slot] if resumes else torch.zeros_like(state[slot])).T.float()
        for piece in _pieces(rows, _PIECE):
            taps = F.linear(F.silu(features[piece].float()), weight, bias)
            inputs = torch.cat([window, x[piece].float()])
            products = taps.view(-1, channels, kept + 1) * inputs.unfold(0, kept + 1, 1)
            out[piece] = F.silu(products.sum(-1))
            window = inputs[len(inputs) - kept :]
        state[slot] = window.T


def gated_rms_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor
) -> None:
    for piece in _pieces(slice(0, len(x)), _PIECE):
        normed = F.rms_norm(x[piece].float(), weight.shape, weight.float(), eps)
        out[piece] = normed * F.silu(gate[piece].float())


def jet_core(
    projected: torch.Tensor,
    layout: ProjectionLayout,
    weights: JetWeights,
    conv_state: torch.Tensor,
    state: torch.Tensor,
    batch: SequenceBatch,
    out: torch.Tensor,
) -> None:
    def by_head(x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(1, (state.shape[1], -1))

    x, features = projected[:, layout.v], projected[:, layout.features]
    v = x.new_empty(x.shape)
    dynamic_conv(x, features, weights.taps_weight, weights.taps_bias, conv_state, batch, v)
    q, k = (by_head(F.silu(projected[:, part])) for part in (layout.q, layout.k))
    step = F.softplus(projected[:, layout.decay].float() + weights.dt_bias.float())
    g = -weights.a_log.float().exp() * step
    beta = projected[:, layout.beta].float().sigmoid()
    heads = by_head(out)
    gated_delta_rule(q, k, by_head(v), g, beta, state, batch, heads)
    for rows, _, _ in batch.live_sequences():  # padding stays zero, whatever its gate holds
        gate = by_head(projected[rows, layout.gate])
        gated_rms_norm(heads[rows], gate, weights.norm_weight, weights.norm_eps, heads[rows])
