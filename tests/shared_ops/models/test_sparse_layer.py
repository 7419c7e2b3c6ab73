"""The indexer's steps take whatever an engine's rope returns."""

import pytest
import torch

from shared_ops import quantize_index_queries
from shared_ops.models.sparse.layer import index_operands

ROPES = {
    "in-place": lambda positions, q, k: (q.neg_(), k.neg_()),
    "in-place-views": lambda positions, q, k: (q.neg_().view(q.shape), k.neg_().view(k.shape)),
    "new-tensors": lambda positions, q, k: (-q, -k),
    "leading-dimension": lambda positions, q, k: (-q[None], -k[None]),
}


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize(("tokens", "compiled"), [(1, False), (3, False), (3, True)])
def test_only_the_rope_part_is_turned(rope, tokens, compiled):
    q, k, weights = torch.randn(tokens, 2, 128), torch.randn(tokens, 128), torch.randn(tokens, 2)
    signs = torch.tensor([-1.0, 1.0]).repeat_interleave(64)
    expected = *quantize_index_queries(q * signs, weights), k * signs
    step = index_operands
    if compiled:
        step = torch.compile(step, fullgraph=True, backend="aot_eager")
    found = step(q.flatten(1), k, weights, torch.arange(tokens), ROPES[rope], 64)
    for x, y in zip(found, expected, strict=True):
        assert torch.equal(x.float(), y.float())
