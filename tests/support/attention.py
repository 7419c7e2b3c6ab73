"""Unmasked attention from its formula, in float64."""

from itertools import accumulate, pairwise

import torch


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def exact_attention(q, k, v, lengths, key_lengths=None, scale=None):
    """Packed `[tokens, heads, d]` tensors; rows outside every segment are zeros."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    out = torch.zeros_like(q, dtype=torch.float64)
    bounds = (pairwise(accumulate(sizes, initial=0)) for sizes in (lengths, key_lengths or lengths))
    for (start, end), (key_start, key_end) in zip(*bounds, strict=True):
        logits = torch.einsum("qhd,khd->hqk", q[start:end].double(), k[key_start:key_end])
        weights = (logits * scale).softmax(-1)
        out[start:end] = torch.einsum("hqk,khd->qhd", weights, v[key_start:key_end])
    return out
