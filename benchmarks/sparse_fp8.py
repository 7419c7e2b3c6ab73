"""Sparse MLA over fp8 caches: prefill on rows decoded once."""

from collections.abc import Iterator

import torch

from benchmarks.harness import Case
from benchmarks.sparse_common import filled_cache, random_values, result_check
from benchmarks.sparse_prefill import ROWS, TOKENS, random_slots
from shared_ops import read_mla_cache, sparse_mla_attention
from shared_ops.models.sparse.chunks import Chunk, attend_in_parts


def cases() -> Iterator[Case]:
    for heads in (16, 64, 128):
        yield _decoded_prefill(heads)


def _decoded_prefill(heads: int, kv_format: str = "fp8_ds_mla", topk: int = 2048) -> Case:
    """V3.2's shapes, against twinhull's own kernels on the fp8 rows and on a bf16 cache."""
    q, scale = random_values(TOKENS, heads, 576), 576**-0.5
    kv = filled_cache(ROWS, 64, kv_format, 576)
    indices, slots = random_slots(topk).int(), torch.arange(ROWS, device="cuda")
    lengths, plain = indices.new_full((TOKENS,), topk), q.new_empty((ROWS, 1, 576))
    read_mla_cache(kv, slots, plain[:, 0], kv_format=kv_format)
    chunks = [Chunk(slice(0, TOKENS), slots)]
    return Case(
        name=f"V3.2 prefill, decoded once, {heads} heads",
        ours=lambda: attend_in_parts(q, kv, indices, lengths, scale, 512, kv_format, chunks),
        rivals={
            "twinhull fp8": lambda: sparse_mla_attention(
                q, kv, indices, scale, kv_format=kv_format
            ),
            "twinhull bf16": lambda: sparse_mla_attention(q, plain, indices, scale),
        },
        check=result_check(q, kv, indices, kv_format),
        flops=2 * TOKENS * topk * heads * (576 + 512),
        memory_bytes=q.nbytes * (1 + 512 / 576) + kv.nbytes + indices.nbytes,
    )
