import pytest
import torch

from shared_ops import pools_to_tokens
from tests.support.tensors import Guarded

each_backend = pytest.mark.parametrize("backend", ["reference", "triton"])


def expanded(pools, position, ratio, columns):
    seen = position + 1 if 0 <= position < 1 << 31 else 0
    tokens = list(range(seen // ratio * ratio, seen))
    for pool in pools:
        closed = 0 <= pool < seen // ratio
        tokens += range(pool * ratio, (pool + 1) * ratio) if closed else [-1] * ratio
    return tokens + [-1] * (columns - len(tokens))


@each_backend
@pytest.mark.parametrize(
    ("ratio", "topk", "columns"), [(4, 512, 2176), (4, 3, 15), (3, 2, 8), (1, 2, 2), (4, 0, 3)]
)
def test_the_open_pool_then_the_chosen_ones(device, backend, ratio, topk, columns):
    positions = [0, 2, 3, 4, 9, 14, 3001, (1 << 31) - 1, 1 << 31, -1, -7]
    pools = torch.randint(-1, 2 * topk + 1, (len(positions), topk), dtype=torch.int32)
    pools[-4:, :1] = ((1 << 31) - 1) // ratio
    out = Guarded.holding(pools.new_full((len(pools), columns), 7).to(device), gap=3)
    call = pools.to(device), torch.tensor(positions, device=device), ratio
    pools_to_tokens(*call, out=out.tensor, backend=backend)
    rows = zip(pools.tolist(), positions, strict=True)
    assert out.tensor.tolist() == [expanded(*row, ratio, columns) for row in rows]
    out.assert_intact()
    assert torch.equal(
        pools_to_tokens(*call, backend=backend), out.tensor[:, : (topk + 1) * ratio - 1]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pools": torch.zeros(2, 3).long()}, "pools must be torch.int32"),
        ({"positions": torch.arange(3)}, r"positions must have shape \[2\]"),
        ({"ratio": 0}, "ratio must be at least 1"),
        ({"out": torch.zeros(2, 14).int()}, "out must have at least 15 columns"),
    ],
)
def test_bad_input(change, message):
    call = {"pools": torch.zeros(2, 3).int(), "positions": torch.arange(2), "ratio": 4}
    with pytest.raises((ValueError, TypeError), match=message):
        pools_to_tokens(**call | change)
