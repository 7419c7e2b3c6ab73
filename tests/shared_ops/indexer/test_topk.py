import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared_ops import topk_positions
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
def test_each_kind_of_scores_over_several_tiles(device, backend, kind):
    width = 70_001 if device.type == "cuda" else 8400
    check(DISTRIBUTIONS[kind](width)[None], [width], 512, device, backend)


@each_backend_slowly
@pytest.mark.parametrize("topk", [2048, 2051, 2176])
def test_the_top_k_of_real_models(device, backend, topk):
    counts = [0, topk - 1, topk, topk + 1, 8192, 8193, 32768, 32769]
    check(torch.randn(len(counts), 32769), counts, topk, device, backend)


@each_backend_slowly
def test_short_rows_beside_one_that_takes_three_rounds(device, backend):
    width = 600_000 if device.type == "cuda" else 40_000
    check(torch.randn(3, width), [3000, width, width // 4], 2048, device, backend)


@each_backend
def test_nan_is_picked_last(device, backend):
    nan = torch.tensor(2143289344, dtype=torch.int32).view(torch.float32)
    scores = torch.tensor([[nan, -5.0, -nan, 3.0, nan]] * 3, device=device)
    picked = topk_positions(scores, torch.tensor([5, 3, 1], device=device), 2, backend=backend)
    assert picked.tolist() == [[1, 3], [0, 1], [0, -1]]
