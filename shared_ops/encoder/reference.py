"""Encoder attention in plain PyTorch, in float32, one batch of equal segments at a time."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from shared_ops.encoder.problem import Problem
from shared_ops.encoder.segments import equal_runs, lengths_from_offsets

# Where PyTorch has no fused kernel it holds every score of a call: 256 MB of them at most.
MAX_SCORES = 1 << 26


@torch.no_grad()
def attend(problem: Problem) -> None:
    q, k, v, out, cu_seqlens, cu_seqlens_k, _, scale = problem
    if cu_seqlens is None or cu_seqlens_k is None:
        _attend_batch(q, k, v, out, scale)
        return
    query_lengths = lengths_from_offsets(cu_seqlens.tolist(), len(q), "cu_seqlens")
    key_lengths = lengths_from_offsets(cu_seqlens_k.tolist(), len(k), "cu_seqlens_k")
    out.zero_()
    for run in equal_runs(query_lengths, key_lengths):
        _attend_batch(*run.batches(q, k, v, out), scale)


def _attend_batch(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, scale: float
) -> None:
    """Fill `out`; all four are `[batch, length, heads, d]`."""
    _, queries, heads, _ = q.shape
    rows = max(1, MAX_SCORES // (heads * k.shape[1]))
    segments = max(1, rows // queries)
    parts = (x.transpose(1, 2).split(segments) for x in (q, k, v, out))
    for q_part, k_part, v_part, out_part in zip(*parts, strict=True):
        keys, values = _dense_float(k_part), _dense_float(v_part)
        for start in range(0, queries, rows):
            out_part[:, :, start : start + rows] = scaled_dot_product_attention(
                _dense_float(q_part[:, :, start : start + rows]),
                keys,
                values,
                scale=scale,
                enable_gqa=heads != k.shape[2],
            )


def _dense_float(x: torch.Tensor) -> torch.Tensor:
    """A copy: on CUDA, PyTorch picks a kernel that fails on rows not aligned to 16 bytes."""
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
