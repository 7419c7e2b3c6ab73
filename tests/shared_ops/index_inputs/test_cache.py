import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared_ops import index_cache_views, quantize_e4m3, quantize_index_queries, write_index_cache
from tests.shared_ops.indexer.batches import E4M3, each_backend
from tests.support.tensors import Guarded

DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])


def expected_rounding(x):
    x = x.cpu().double()
    scales = (x.abs().amax(-1).clamp_min(1e-4) / 448).log2().ceil().exp2()
    return (x / scales[..., None]).float().to(E4M3).view(torch.uint8), scales.float()


def varied_rows(*shape):
    return torch.randn(shape) * 10 ** torch.empty(*shape[:-1], 1).uniform_(-7, 3)


@each_backend
@given(
    rows=st.lists(st.integers(0, 5), max_size=3),
    dim=st.sampled_from([5, 128]),
    dtype=DTYPES,
    seed=st.integers(0, 999),
)
def test_rows_round_to_the_nearest_e4m3(device, backend, rows, dim, dtype, seed):
    torch.manual_seed(seed)
    x = varied_rows(*rows, dim + 16).to(device, dtype)[..., :dim]
    values, scales = quantize_e4m3(x, backend=backend)
    expected_values, expected_scales = expected_rounding(x)
    assert torch.equal(values.view(torch.uint8).cpu(), expected_values)
    assert torch.equal(scales.cpu(), expected_scales)


@each_backend
def test_scales_at_the_edges(device, backend):
    peaks = [448.0, 448.0001, -896.0, 0.0, 3e38, math.nan, math.inf, -math.inf]
    x = torch.zeros(len(peaks), 128)
    x[:, 7] = torch.tensor(peaks)
    values, scales = quantize_e4m3(x.to(device), backend=backend)
    assert scales[:5].tolist() == [1, 2, 2, 2**-22, 2**120]
    assert scales[5:].isnan().all()
    assert values.float()[:, 7].tolist() == [448, 224, -448, 0, 224, 0, 0, 0]


@each_backend
def test_query_scales_move_into_the_weights(device, backend):
    q = varied_rows(6, 5, 128).to(device, torch.bfloat16).transpose(0, 1)
    weights = torch.randn(6, 5).to(device, torch.bfloat16).T
    values, scaled = quantize_index_queries(q, weights, backend=backend)
    expected_values, scales = expected_rounding(q)
    assert torch.equal(values.view(torch.uint8).cpu(), expected_values)
    assert torch.equal(scaled.cpu(), scales * weights.cpu().float())


@each_backend
@given(
    page_size=st.sampled_from([1, 3, 64]),
    gap=st.sampled_from([0, 4, 64]),
    dtype=DTYPES,
    seed=st.integers(0, 999),
)
def test_a_write_changes_only_the_named_slots(device, backend, page_size, gap, dtype, seed):
    torch.manual_seed(seed)
    capacity = 7 * page_size
    wild = torch.tensor([-1, -page_size, capacity, 2143289344, 1 << 40])
    slots = torch.cat([torch.randperm(capacity)[: min(capacity - 1, 20)], wild])
    slots = slots[torch.randperm(len(slots))]
    k = varied_rows(len(slots), 192).to(device, dtype)[:, :128]
    cache = Guarded((7, page_size, 132), torch.uint8, device, gap)
    write_index_cache(k, cache.tensor, slots.to(device), backend=backend)

    expected = torch.full((7, page_size * 132), 0xFF, dtype=torch.uint8)
    for slot, values, scale in zip(slots.tolist(), *expected_rounding(k), strict=True):
        if 0 <= slot < capacity:
            page, row = expected[slot // page_size], slot % page_size
            page[row * 128 :][:128] = values
            page[page_size * 128 + row * 4 :][:4] = scale[None].view(torch.uint8)
    assert torch.equal(cache.tensor.flatten(1).cpu(), expected)
    cache.assert_intact()


def test_views_show_what_was_written(device):
    cache = Guarded((3, 4, 132), torch.uint8, device, gap=8).tensor
    write_index_cache(torch.full((1, 128), 7.0).to(device), cache, torch.tensor([6]).to(device))
    values, scales = index_cache_views(cache)
    assert (values[1, 2].float() * scales[1, 2]).tolist() == [7.0] * 128


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.zeros(2, 64)}, r"cache must have shape \[pages, page_size, 68\]"),
        ({"k": torch.zeros(2, 128).double()}, "k must be"),
        ({"slots": torch.zeros(2)}, "slots must be"),
        ({"slots": torch.arange(3)}, "slots must have shape"),
        ({"cache": torch.zeros(2, 8, 132, dtype=torch.uint8)[:, ::2]}, "contiguous pages"),
        ({"cache": torch.zeros(2, 1, 133, dtype=torch.uint8)[..., :132]}, "multiple of 4"),
        ({"cache": torch.zeros(2, 1, 136, dtype=torch.uint8)[..., 1:133]}, "multiple of 4"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_a_bad_write_is_refused_and_writes_nothing(change, message):
    cache = torch.zeros(2, 4, 132, dtype=torch.uint8)
    arguments = {"k": torch.ones(2, 128), "cache": cache, "slots": torch.arange(2)} | change
    with pytest.raises((TypeError, ValueError), match=message):
        write_index_cache(**arguments)
    assert not arguments["cache"].any()
