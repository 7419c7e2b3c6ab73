"""KDA's steps on packed batches, against a token at a time in float64."""

import pytest
import torch
import torch.nn.functional as F

from shared_ops.dense.recurrent import causal_conv, channel_delta_rule
from shared_ops.jet import SequenceBatch

# A resumed prompt, padding, an empty sequence, a new one of one token, and two tokens past the end.
BATCH = SequenceBatch(
    torch.tensor([0, 300, 302, 302, 303]),
    torch.tensor([2, -1, 1, 0]),
    torch.tensor([True, True, False, False]),
)
TOKENS, LIVE = 305, ((range(300), 2), (range(302, 303), 0))


def pool(*shape):
    """Transposed, with NaN where the new sequence starts; and what it stands for."""
    state = torch.randn(3, *shape).mT
    exact = state.double()
    state[0], exact[0] = torch.nan, 0
    return state, exact


def test_the_convolution():
    x, weight, bias = torch.randn(TOKENS, 5), torch.randn(5, 4), torch.randn(5)
    (state, exact), expected = pool(3, 5), torch.zeros(TOKENS, 5).double()
    for tokens, slot in LIVE:
        for t in tokens:
            inputs = torch.cat([exact[slot], x[t, :, None]], 1)
            expected[t], exact[slot] = F.silu((inputs * weight).sum(1) + bias), inputs[:, 1:]
    assert (causal_conv(x, weight, state, BATCH, bias) - expected).abs().max() < 1e-5
    assert torch.equal(state.double(), exact)


@pytest.mark.parametrize("sharpest", [5.0, 1e30, torch.inf])
def test_the_delta_rule(sharpest):
    (q, k), v = torch.randn(2, TOKENS, 2, 6), torch.randn(TOKENS, 2, 4)
    g, beta = -(torch.rand(TOKENS, 2, 6) ** 4), torch.rand(TOKENS, 2)
    g[3::7, :, 1] = -sharpest
    (state, exact), expected = pool(2, 6, 4), torch.zeros(v.shape).double()
    unit_q, unit_k = (x / (x.square().sum(2, True) + 1e-6).sqrt() for x in (q.double(), k.double()))
    for tokens, slot in LIVE:
        for t in tokens:
            exact[slot] *= g[t, :, None].double().exp()
            write = beta[t, :, None] * (v[t] - (exact[slot] * unit_k[t, :, None]).sum(2))
            exact[slot] += write[..., None] * unit_k[t, :, None]
            expected[t] = (exact[slot] * unit_q[t, :, None]).sum(2) / 6**0.5
    assert (channel_delta_rule(q, k, v, g, beta, state, BATCH) - expected).abs().max() < 1e-5
    assert (state - exact).abs().max() < 1e-5


def test_a_bad_batch_or_pool_writes_nothing():
    x, weight, state = torch.ones(TOKENS, 5), torch.ones(5, 4), torch.zeros(2, 5, 3)
    with pytest.raises(ValueError, match="names slot 2 of a pool of 2"):
        causal_conv(x, weight, state, BATCH)
    with pytest.raises(ValueError, match=r"state must have shape \[slots, 5, 3\]"):
        causal_conv(x, weight, state.mT, BATCH)
    assert not state.any()
