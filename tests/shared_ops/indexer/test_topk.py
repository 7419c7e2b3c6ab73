import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared_ops import topk_positions
from shared_ops.runtime.devices import gpu_of
from tests.shared_ops.indexer.batches import each_backend, each_backend_slowly, expected_positions
from tests.support.tensors import Guarded

ODD_VALUES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, -1e-45, 3.4e38, 1.0])
DISTRIBUTIONS = {
    "bell": torch.randn,
    "rising": lambda n: torch.arange(float(n)),
    "falling": lambda n: -torch.arange(float(n)),
    "few values": lambda n: torch.randint(-2, 3, (n,)).float(),
    "one value": torch.ones,
    "neighbouring floats": lambda n: 1 + torch.randint(4, (n,)) * 2.0**-23,
    "any bits": lambda n: torch.randint(-(2**31), 2**31, (n,)).int().view(torch.float32),
    "odd values": lambda n: ODD_VALUES[torch.randint(len(ODD_VALUES), (n,))],
    "waves": lambda n: torch.sin(torch.arange(n) / 300) + torch.randn(n) / 9,
    "mostly NaN": lambda n: torch.randn(n).masked_fill(torch.rand(n) < 0.99, math.nan),
}


def check(scores, counts, topk, device, backend):
    out = Guarded((len(scores), topk), torch.int32, device, gap=3)
    out.tensor.fill_(-7)
    key_counts = torch.tensor(counts, dtype=torch.int32, device=device)
    topk_positions(scores.to(device), key_counts, topk, out=out.tensor, backend=backend)
    assert out.tensor.tolist() == expected_positions(scores, counts, topk)
    out.assert_intact()


@each_backend
@given(
    kind=st.sampled_from(list(DISTRIBUTIONS)),
    width=st.integers(0, 3000),
    count=st.integers(-1, 3100),
    topk=st.sampled_from([1, 7, 512]),
    seed=st.integers(0, 999),
)
def test_any_scores(device, backend, kind, width, count, topk, seed):
    torch.manual_seed(seed)
    check(DISTRIBUTIONS[kind](2 * width)[None, ::2], [count], topk, device, backend)


@each_backend_slowly
@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_each_kind_of_scores_in_a_row_longer_than_a_tile(device, backend, kind):
    width = 70_001 if device.type == "cuda" else 8400
    check(DISTRIBUTIONS[kind](width)[None], [width], 512, device, backend)


@each_backend_slowly
@pytest.mark.parametrize("topk", [2048, 2051, 2176])
def test_the_top_k_of_real_models(device, backend, topk):
    counts = [0, topk - 1, topk, topk + 1, 4096, 4097, 8192, 8193, 32768, 32769]
    check(torch.randn(len(counts), 32769), counts, topk, device, backend)


@each_backend_slowly
@pytest.mark.parametrize(
    ("kind", "topk", "tile"),
    [("bell", 2048, 8192), ("odd values", 2048, 8192), ("few values", 4096, 16_384)],
)
def test_rows_of_two_tiles_with_a_multiprocessor_each(device, backend, kind, topk, tile):
    rows, width = gpu_of(device).multiprocessors, 2 * tile + 1
    counts = ([tile + 1, tile + 4099, 2 * tile, width] * rows)[:rows]
    check(DISTRIBUTIONS[kind](rows * width).view(rows, width), counts, topk, device, backend)


@each_backend_slowly
def test_short_rows_beside_a_long_one(device, backend):
    width = 600_000 if device.type == "cuda" else 40_000
    check(torch.randn(3, width), [3000, width, width // 4], 2048, device, backend)


@each_backend_slowly
@pytest.mark.parametrize("topk", [1, 2730, 2731, 8192])
def test_the_least_and_the_most_that_each_tile_takes(device, backend, topk):
    check(torch.randn(2, 33_000), [topk + 1, 33_000], topk, device, backend)


@each_backend_slowly
@pytest.mark.parametrize("bias", [-9, -1, -0.5, 1, 9])
def test_a_sample_that_misleads(device, backend, bias):
    """Low samples leave too many candidates, and high ones too few."""
    scores, strides = torch.randn(300, 16, 4), torch.arange(300)
    scores[strides, strides * 7 % 16] += bias
    check(scores.view(1, -1), [scores.numel() - 3], 2048, device, backend)


@each_backend_slowly
@pytest.mark.parametrize("tied", [1, 700, 5000])
def test_ties_at_the_threshold_among_several_programs_candidates(device, backend, tied):
    scores, order = torch.rand(15_000), torch.randperm(15_000)
    scores[order[:2047]] += 3
    scores[order[2047:][:tied]] = 2
    check(scores[None], [15_000], 2048 + tied // 2 % 600, device, backend)


@each_backend
def test_nan_is_picked_last(device, backend):
    nan = torch.tensor(2143289344, dtype=torch.int32).view(torch.float32)
    scores = torch.tensor([[nan, -5.0, -nan, 3.0, nan]] * 3, device=device)
    picked = topk_positions(scores, torch.tensor([5, 3, 1], device=device), 2, backend=backend)
    assert picked.tolist() == [[1, 3], [0, 1], [0, -1]]
