"""mHC's arguments, and its formulas in float64."""

import torch

from shared_ops import mhc_head, mhc_post, mhc_pre
from tests.shared_ops.rope.problems import assert_rounded, exact_norm
from tests.support.tensors import Guarded


def arguments(device, tokens=3, count=4, hidden=64, dtype=torch.float32, head=False):
    logits = count if head else (2 + count) * count
    with torch.device(device):
        return {
            "streams": Guarded.holding(torch.randn(tokens, count, hidden).to(dtype), gap=16).tensor,
            "fn": Guarded.holding(torch.randn(logits, count * hidden) * hidden**-0.5).tensor,
            "scale": torch.tensor([0.5] if head else [0.5, 0.7, 1.1]),
            "base": torch.randn(logits),
            "norm_weight": torch.randn(hidden).to(dtype),
        }


def exact_pre(streams, fn, scale, base, norm_weight, norm_eps=1e-6, eps=1e-6, iterations=20):
    count = streams.shape[1]
    parts = (torch.arange(len(fn)) // count).clamp(max=2)
    logits = exact_norm(streams.flatten(1), None, norm_eps) @ fn.double().T * scale[parts] + base
    x = torch.einsum("ts,tsh->th", logits[:, :count].sigmoid() + eps, streams.double())
    x = x if norm_weight is None else exact_norm(x, norm_weight, norm_eps)
    if len(fn) == count:
        return (x,)
    comb = logits[:, 2 * count :].view(-1, count, count).softmax(2) + eps
    for dim in [1] + [2, 1] * (iterations - 1):
        comb /= comb.sum(dim, keepdim=True) + eps
    return x, 2 * logits[:, count : 2 * count].sigmoid(), comb


def check_head(call, backend):
    assert_rounded(mhc_head(**call, backend=backend), *exact_pre(**call), atol=1e-4)


def check_sublayer(call, backend, out=None):
    """`mhc_pre`, and then `mhc_post` with its results."""
    results = x, post, comb = mhc_pre(**call, backend=backend)
    for result, expected in zip(results, exact_pre(**call), strict=True):
        assert_rounded(result, expected, atol=1e-4 if result is x else 1e-5)
    streams = call["streams"]
    expected = comb.double().mT @ streams.double() + post.double()[..., None] * x[:, None]
    assert_rounded(mhc_post(x, streams, post, comb, out=out, backend=backend), expected)
