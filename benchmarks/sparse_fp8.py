"""Sparse MLA over fp8 caches beside bf16 ones: decode, and prefill on rows decoded once."""

from collections.abc import Iterator

import torch

from benchmarks.harness import Case
from benchmarks.sparse_common import filled_cache, random_values, result_check
from benchmarks.sparse_prefill import ROWS, TOKENS, random_slots
from shared_ops import read_mla_cache, sparse_mla_attention
from shared_ops.models.sparse.chunks import Chunk, attend_in_parts

_FORMAT, _TOPK, _SCALE = "fp8_ds_mla", 2048, 576**-0.5


def cases() -> Iterator[Case]:
    for heads in (16, 64):
        yield _decode(heads)
    for heads in (16, 64, 128):
        yield _decoded_prefill(heads)


def _caches(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The same rows in fp8 and in bf16."""
    kv = filled_cache(rows, 64, _FORMAT, 576)
    plain = kv.new_empty((rows, 1, 576), dtype=torch.bfloat16)
    read_mla_cache(kv, torch.arange(rows, device="cuda"), plain[:, 0], kv_format=_FORMAT)
    return kv, plain


def _decode(heads: int, batch: int = 120, context: int = 4096) -> Case:
    q, (kv, plain) = random_values(batch, heads, 576), _caches(batch * context)
    picks = torch.rand(batch, context, device="cuda").topk(_TOPK).indices
    indices = (picks + context * torch.arange(batch, device="cuda")[:, None]).int()
    return Case(
        name=f"V3.2 decode, batch {batch}, {heads} heads",
        ours=lambda: sparse_mla_attention(q, kv, indices, _SCALE, kv_format=_FORMAT),
        rivals={"twinhull bf16": lambda: sparse_mla_attention(q, plain, indices, _SCALE)},
        check=result_check(q, kv, indices, _FORMAT),
        flops=2 * batch * _TOPK * heads * (576 + 512),
        memory_bytes=q.nbytes * (1 + 512 / 576) + indices.numel() * kv.shape[2],
    )


def _decoded_prefill(heads: int) -> Case:
    q, (kv, plain) = random_values(TOKENS, heads, 576), _caches(ROWS)
    indices = random_slots(_TOPK).int()
    lengths = indices.new_full((TOKENS,), _TOPK)
    chunks = [Chunk(slice(0, TOKENS), torch.arange(ROWS, device="cuda"))]
    return Case(
        name=f"V3.2 prefill, decoded once, {heads} heads",
        ours=lambda: attend_in_parts(q, kv, indices, lengths, _SCALE, 512, _FORMAT, chunks),
        rivals={
            "twinhull fp8": lambda: sparse_mla_attention(q, kv, indices, _SCALE, kv_format=_FORMAT),
            "twinhull bf16": lambda: sparse_mla_attention(q, plain, indices, _SCALE),
        },
        check=result_check(q, kv, indices, _FORMAT),
        flops=2 * TOKENS * _TOPK * heads * (576 + 512),
        memory_bytes=q.nbytes * (1 + 512 / 576) + kv.nbytes + indices.nbytes,
    )
