"""Bidirectional attention from its formula, in float64."""

from itertools import accumulate, pairwise

import torch


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def exact_attention(q, k, v, lengths, key_lengths=None, scale=None, window=None, sinks=None):
    """Packed `[tokens, heads, d]` tensors. Rows that see no key are zeros."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    out = torch.zeros_like(q, dtype=torch.float64)
    bounds = (pairwise(accumulate(sizes, initial=0)) for sizes in (lengths, key_lengths or lengths))
    for (start, end), (key_start, key_end) in zip(*bounds, strict=True):
        logits = torch.einsum("qhd,khd->hqk", q[start:end].double(), k[key_start:key_end]) * scale
        hidden = _outside(window or (-1, -1), end - start, key_end - key_start).to(q.device)
        log_total = logits.masked_fill_(hidden, -torch.inf).logsumexp(-1, keepdim=True)
        if sinks is not None:
            log_total = log_total.logaddexp(sinks.double()[:, None, None])
        weights = logits.sub_(log_total).exp_().masked_fill_(hidden, 0)
        out[start:end] = torch.einsum("hqk,khd->qhd", weights, v[key_start:key_end])
    return out


def _outside(window, queries, keys):
    """Counted from the segment's end, where the last query stands at the last key."""
    ahead = torch.arange(-keys, 0) - torch.arange(-queries, 0)[:, None]
    left, right = (torch.inf if side == -1 else float(side) for side in window)
    return (ahead < -left) | (ahead > right)
