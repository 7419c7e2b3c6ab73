"""The CPU platforms' plain operators, against formulas in float64."""

from itertools import accumulate

import torch
from hypothesis import given
from hypothesis import strategies as st

from shared_ops.dense.attention import Visibility, attend, paged_attention, write_paged_cache
from shared_ops.dense.experts import swiglu_experts
from shared_ops.dense.sampling import sample_tokens

SCALE = 0.4
windows = st.none() | st.integers(1, 300)


def exact_attention(q, k, v, causal, window):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    visible = torch.ones(len(q), len(k), dtype=torch.bool)
    own_key = len(k) - len(q)
    if causal:
        visible = visible.tril(own_key)
    if window is not None:
        visible = visible.triu(own_key - window + 1).tril(own_key + window - 1)
    logits = torch.einsum("qhd,khd->hqk", q.double(), k) * SCALE
    return torch.einsum("hqk,khd->qhd", logits.masked_fill(~visible, -torch.inf).softmax(-1), v)


@given(st.integers(1, 600), st.integers(0, 40), st.booleans(), windows)
def test_one_sequence(queries, earlier_keys, causal, window):
    keys = queries + earlier_keys
    q, k, v = torch.randn(queries, 4, 8), torch.randn(keys, 2, 8), torch.randn(keys, 2, 6)
    out = attend(q, k, v, SCALE, Visibility(causal=causal, window=window))
    assert (out - exact_attention(q, k, v, causal, window)).abs().max() < 1e-5


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 44)), min_size=1, max_size=4), windows)
def test_a_batch_in_a_dirty_paged_cache(requests, window):
    page, pages_each = 8, 8
    cache = torch.full((len(requests) * pages_each, 2, page, 16), torch.nan)
    table = torch.randperm(len(cache)).view(len(requests), pages_each)
    queries, expected = [], []
    for row, (new, earlier) in zip(table, requests, strict=True):
        q, (k, v) = torch.randn(new, 4, 8), torch.randn(2, new + earlier, 2, 8)
        positions = torch.arange(new + earlier)
        write_paged_cache(k, v, cache, row[positions // page] * page + positions % page)
        write_paged_cache(k, v, cache, torch.full_like(positions, -1))
        queries.append(q)
        expected.append(exact_attention(q, k, v, True, window))
    starts, counts = [0, *accumulate(map(len, queries))], list(map(sum, requests))
    visibility = Visibility(window=window)
    out = paged_attention(torch.cat(queries), cache, table, starts, counts, SCALE, visibility)
    assert (out - torch.cat(expected)).abs().max() < 1e-5
    assert int(cache[:, 0, :, 0].isfinite().sum()) == sum(counts)


def test_experts_of_another_rank_add_nothing():
    x, gate_up, down = torch.randn(9, 8), torch.randn(4, 12, 8), torch.randn(4, 8, 6)
    ids, weights = torch.randint(-1, 4, (9, 3)), torch.rand(9, 3)
    gate, up = torch.einsum("tcih,th->tci", gate_up[ids].double(), x.double()).chunk(2, -1)
    answers = torch.einsum("tchi,tci->tch", down[ids].double(), gate * gate.sigmoid() * up)
    expected = (answers * (weights * (ids >= 0))[..., None]).sum(1)
    assert (swiglu_experts(x, gate_up, down, ids, weights) - expected).abs().max() < 1e-4


def test_samples_follow_the_tempered_distribution():
    logits, draws = torch.tensor([2.0, 0.0, -torch.inf, 1.0]), 4000
    tokens = sample_tokens(logits.expand(draws, -1), [2.0] * draws, [-7] * draws, range(draws))
    shares = tokens.bincount(minlength=4) / draws
    assert shares[2] == 0
    assert (shares - (logits / 2).softmax(0)).abs().max() < 0.03
    assert sample_tokens(logits[None], [0.0], [1], [0]).tolist() == [0]
