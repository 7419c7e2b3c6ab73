import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shared_ops import index_cache_views, indexer_scores, indexer_topk
from shared_ops.indexer import tuning
from tests.shared_ops.indexer.batches import (
    E4M3,
    each_backend_slowly,
    each_scorer,
    expected_positions,
    expected_scores,
    make_batch,
)
from tests.support.tensors import Guarded, relative_error

WILD = 2143289344


def check(batch, topk, max_keys, backend):
    """Scores are near float64's, and both forms of top-k are exactly the best of those scores."""
    scores = indexer_scores(*batch, max_keys=max_keys, backend=backend).cpu()
    expected = expected_scores(batch, max_keys)
    seen = expected > -math.inf
    assert torch.equal(scores != -math.inf, seen)
    # Tensor cores add e4m3 products with about 14 bits of precision.
    assert relative_error(scores[seen], expected[seen]) < (1e-3 if batch.q.is_cuda else 1e-6)

    slots = [batch.slots(token) for token in range(len(scores))]
    positions = expected_positions(scores, map(len, slots), topk)
    best = batch.weights.new_full((len(scores), topk), math.nan)
    picked = indexer_topk(*batch, topk, max_keys=max_keys, scores=best, backend=backend)
    assert picked.tolist() == positions
    padded = torch.nn.functional.pad(scores, (1, 0), value=-math.inf)
    torch.testing.assert_close(best.cpu(), padded.gather(1, picked.cpu().long() + 1))

    out = Guarded(picked.shape, torch.int32, picked.device, gap=5)
    out.tensor.fill_(-7)
    indexer_topk(*batch, topk, max_keys=max_keys, as_slots=True, out=out.tensor, backend=backend)
    assert out.tensor.tolist() == [
        [row[position] if position >= 0 else -1 for position in chosen]
        for row, chosen in zip(slots, positions, strict=True)
    ]
    out.assert_intact()


@each_backend_slowly
@settings(max_examples=8)
@given(
    requests=st.lists(st.tuples(st.integers(1, 5), st.integers(5, 150)), min_size=1, max_size=2),
    heads=st.sampled_from([1, 20, 64, 128]),
    dim=st.sampled_from([32, 128]),
    page_size=st.sampled_from([1, 24, 64, 128]),
    gap=st.sampled_from([0, 4]),
    max_keys=st.integers(1, 300),
    seed=st.integers(0, 999),
)
def test_random_batches(device, backend, requests, heads, dim, page_size, gap, max_keys, seed):
    torch.manual_seed(seed)
    batch = make_batch(requests, device, heads=heads, dim=dim, page_size=page_size, gap=gap)
    check(batch, 16, max_keys, backend)


@pytest.mark.gpu
@given(
    requests=st.lists(st.tuples(st.integers(1, 11), st.integers(11, 900)), min_size=1, max_size=4),
    heads=st.sampled_from([1, 20, 64]),
    page_size=st.sampled_from([64, 256]),
    gap=st.sampled_from([0, 4, 16]),
    seed=st.integers(0, 999),
)
def test_random_batches_on_the_fastest_backend(device, requests, heads, page_size, gap, seed):
    torch.manual_seed(seed)
    check(make_batch(requests, device, heads=heads, page_size=page_size, gap=gap), 16, 900, None)


@each_scorer
def test_wild_requests_pages_and_counts(device, backend):
    batch = make_batch([(4, 192), (5, 100)], device, heads=64, index=torch.int64)
    batch.request_ids[4:7] = torch.tensor([-1, 2, WILD])
    batch.key_counts[:2] = torch.tensor([-5, WILD])
    batch.block_table[0, 1], batch.block_table[1, 0] = -1, WILD
    check(batch, 140, 250, backend)


@each_scorer
def test_nan_keys_are_picked_last(device, backend):
    batch = make_batch([(2, 64)], device)
    index_cache_views(batch.cache)[1][:, 10:] = math.nan
    assert indexer_scores(*batch, max_keys=64, backend=backend)[:, 10:63].isnan().all()
    picked = indexer_topk(*batch, 16, max_keys=64, backend=backend)
    assert picked.tolist() == [list(range(16))] * 2


@each_scorer
def test_tied_keys_give_the_same_slots_alone_and_in_a_batch(device, backend):
    batch = make_batch([(4, 200), (1, 90)], device, heads=64)
    values, scales = index_cache_views(batch.cache)
    values[:] = torch.randn(2, 128).to(device, E4M3).repeat(32, 1)
    scales[:] = 1
    together = indexer_topk(*batch, 8, max_keys=200, backend=backend)
    for token in (0, 3, 4):
        alone = indexer_topk(*batch.of_tokens([token]), 8, max_keys=999, backend=backend)
        assert alone[0].tolist() == together[token].tolist()
        assert alone[0].tolist() in (list(range(0, 16, 2)), list(range(1, 16, 2)))


@each_scorer
@pytest.mark.parametrize("heads", [12, 32, 64])
def test_splitting_a_prompt_changes_no_bit_of_its_scores(device, backend, heads):
    batch = make_batch([(13, 130)], device, heads=heads)
    whole = indexer_scores(*batch, max_keys=130, backend=backend)
    for tokens in (slice(1), slice(1, 4), slice(4, 9), slice(5, 13)):
        part = indexer_scores(*batch.of_tokens(tokens), max_keys=130, backend=backend)
        assert torch.equal(part, whole[tokens])


def test_queries_at_an_odd_address(device):
    batch = make_batch([(2, 70)], device)
    odd = batch.q.new_empty(2, 4, 129)[..., 1:].copy_(batch.q)
    scores = [indexer_scores(q, *batch[1:], max_keys=70, backend="triton") for q in (batch.q, odd)]
    assert torch.equal(*scores)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "tokens"), [(3, 6), (9, 10)])
def test_a_batch_too_large_for_the_scratch_memory(device, monkeypatch, rows, tokens):
    monkeypatch.setattr(tuning, "SCRATCH_BYTES", rows * 128 * 4)
    check(make_batch([(1, 70), (tokens, 100)], device), 16, 100, "triton")


@each_scorer
@pytest.mark.parametrize("place", [0, 5, 66, 127])  # each of a word's four bytes
def test_every_finite_e4m3_byte_scores_as_its_value(device, backend, place):
    batch = make_batch([(1, 254)], device, heads=2, page_size=256)
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    values, scales = index_cache_views(batch.cache)
    values.view(torch.uint8)[:] = 0
    values.view(torch.uint8)[:, :254, place] = codes
    scales[:] = 1
    batch.q[0] = torch.tensor([[1.0], [-1.0]]).to(device, E4M3)
    batch.weights[0] = torch.tensor([1.0, -1.0])
    scores = indexer_scores(*batch, max_keys=254, backend=backend)
    assert scores[0].tolist() == codes.view(E4M3).float().tolist()


@each_scorer
def test_empty_batches_tables_and_caches(device, backend):
    batch = make_batch([(2, 9)], device)
    options = {"max_keys": 9, "as_slots": True, "backend": backend}
    assert indexer_topk(*batch.of_tokens(slice(0)), 4, **options).shape == (0, 4)
    for empty in (
        batch._replace(block_table=batch.block_table[:0]),
        batch._replace(block_table=batch.block_table[:, :0]),
        batch._replace(cache=batch.cache[:0]),
    ):
        assert indexer_topk(*empty, 4, **options).tolist() == [[-1] * 4] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 4, 128)}, "q must be torch.float8_e4m3fn"),
        ({"weights": torch.zeros(2, 5)}, "weights must have shape"),
        ({"block_table": torch.zeros(1, 1)}, "block_table must be"),
        ({"request_ids": [0, 0]}, "request_ids must be a tensor"),
        ({"key_counts": torch.arange(3)}, "key_counts must have shape"),
        ({"topk": 0}, "topk must be at least 1"),
        ({"max_keys": 1 << 25}, "max_keys must be at most 16777216"),
        ({"out": torch.zeros(2, 4, dtype=torch.int64)}, "out must be"),
        ({"out": torch.zeros(4, 2, dtype=torch.int32).T}, "out must have stride 1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = make_batch([(2, 9)], "cpu")._asdict() | {"topk": 4, "max_keys": 9} | change
    with pytest.raises((TypeError, ValueError), match=message):
        indexer_topk(**arguments)


def test_triton_states_its_limits(device):
    with pytest.raises(ValueError, match="topk of up to 8192, not 9000"):
        indexer_topk(*make_batch([(1, 9)], device), 9000, max_keys=9, backend="triton")
