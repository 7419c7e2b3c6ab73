"""Sparse MLA decode: each request attends to 2048 of its own 16384 rows."""

from collections.abc import Iterator
from itertools import product

import torch

from benchmarks.harness import Case
from benchmarks.sparse_common import bf16_rivals, flashmla_decode, result_check
from shared_ops import sparse_mla_attention, write_mla_cache

CONTEXT, TOPK, PAGE_SIZE, WIDTH = 16384, 2048, 64, 576
SCALE = WIDTH**-0.5


def cases() -> Iterator[Case]:
    between = [(5, 16), (48, 16), (80, 16), (16, 32), (48, 64), (80, 64), (160, 64)]
    shapes = [*product((1, 16, 128), (16, 64, 128)), *between]
    for kv_format, (batch, heads) in product(("fp8_ds_mla", "plain"), shapes):
        yield decode_case(batch, heads, kv_format)


def _inputs(batch: int, heads: int, kv_format: str, context: int) -> tuple[torch.Tensor, ...]:
    q = torch.randn(batch, heads, WIDTH, dtype=torch.bfloat16, device="cuda")
    kv = torch.randn(batch * context, 1, WIDTH, dtype=torch.bfloat16, device="cuda")
    if kv_format != "plain":
        rows, kv = kv[:, 0], kv.new_empty(len(kv) // PAGE_SIZE, PAGE_SIZE, 656, dtype=torch.uint8)
        slots = torch.arange(len(rows), device="cuda")
        write_mla_cache(rows[:, :512], rows[:, 512:], kv, slots, kv_format=kv_format)
    first_rows = context * torch.arange(batch, device="cuda")[:, None]
    picks = torch.rand(batch, context, device="cuda").topk(TOPK).indices + first_rows
    return q, kv, picks.int()[:, None]


def decode_case(batch: int, heads: int, kv_format: str, context: int = CONTEXT) -> Case:
    q, kv, indices = _inputs(batch, heads, kv_format, context)
    fp8 = kv_format != "plain"
    if fp8:
        rivals = {"FlashMLA": flashmla_decode(q, kv, indices, SCALE)}
    else:
        rivals = bf16_rivals(q, kv, indices)
    return Case(
        name=f"{'fp8' if fp8 else 'bf16'}, batch {batch}, {heads} heads",
        ours=lambda: sparse_mla_attention(q, kv, indices, SCALE, kv_format=kv_format),
        rivals=rivals,
        check=result_check(q, kv, indices, kv_format),
        flops=2 * batch * heads * TOPK * (WIDTH + 512),
        memory_bytes=batch * TOPK * kv[0, 0].nbytes + q.nbytes * (1 + 512 / WIDTH),
    )
