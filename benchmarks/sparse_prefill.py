"""Sparse MLA prefill in bf16: 4096 tokens over a cache of 32768 rows."""

from collections.abc import Iterator

import torch

from benchmarks.harness import Case
from benchmarks.sparse_common import bf16_rivals, result_check
from shared_ops import sparse_mla_attention

TOKENS, ROWS = 4096, 32768


def cases() -> Iterator[Case]:
    shapes = [(576, heads, 2048) for heads in (8, 16, 32, 64, 128)]
    for width, heads, topk in [*shapes, (512, 64, 512), (512, 128, 1024)]:
        yield _case(f"d {width}, {heads} heads, top-{topk}", width, heads, random_slots(topk))
    yield _case("d 576, 64 heads, top-1152, 1500 tokens", 576, 64, random_slots(1152)[:1500])
    for heads in (8, 16, 64):
        yield _case(f"causal, {heads} heads", 576, heads, _causal_slots(2048))
        yield _case(f"80% shared, {heads} heads", 576, heads, _overlapping_slots(2048))


def random_slots(topk: int) -> torch.Tensor:
    return torch.rand(TOKENS, ROWS, device="cuda").topk(topk).indices


def _causal_slots(topk: int) -> torch.Tensor:
    """A prompt's first tokens: token i has i + 1 rows to choose from."""
    scores, slots = (1 + torch.rand(TOKENS, TOKENS, device="cuda")).tril().topk(topk)
    return slots.masked_fill(scores == 0, -1)


def _overlapping_slots(topk: int) -> torch.Tensor:
    """Each run of 64 tokens has 80% of its rows in common."""
    scores = torch.rand(TOKENS, ROWS, device="cuda")
    common = random_slots(topk * 4 // 5)[::64].repeat_interleave(64, 0)
    return scores.scatter(1, common, 2.0).topk(topk).indices.sort().values


def _case(name: str, width: int, heads: int, slots: torch.Tensor) -> Case:
    q = torch.randn(len(slots), heads, width, dtype=torch.bfloat16, device="cuda")
    kv = torch.randn(ROWS, 1, width, dtype=torch.bfloat16, device="cuda")
    indices = slots.int()[:, None]
    return Case(
        name=name,
        ours=lambda: sparse_mla_attention(q, kv, indices, width**-0.5),
        rivals=bf16_rivals(q, kv, indices),
        check=result_check(q, kv, indices),
        flops=2 * int((slots >= 0).sum()) * heads * (width + 512),
        memory_bytes=q.nbytes * (1 + 512 / width) + kv.nbytes + indices.nbytes,
    )
