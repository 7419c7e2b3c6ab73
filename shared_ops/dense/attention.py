"""Ordinary attention, over one sequence or a paged cache of `[pages, kv_heads, page, K + V]`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F

from shared_ops.runtime.arithmetic import cdiv
from shared_ops.runtime.usage import note_usage

# Bounds the mask and the logits to this many rows, however long the prompt is.
QUERIES_PER_STEP = 256


@dataclass(frozen=True, kw_only=True)
class Visibility:
    """Which keys a query sees. `window` counts the query's own position."""

    causal: bool = True
    window: int | None = None

    def key_range(self, first_query: int, last_query: int, keys: int) -> tuple[int, int]:
        start = 0 if self.window is None else max(first_query - self.window + 1, 0)
        if self.causal:
            return start, last_query + 1
        return start, keys if self.window is None else min(last_query + self.window, keys)

    def mask(self, query_positions: torch.Tensor, key_positions: torch.Tensor) -> torch.Tensor:
        distance = query_positions[:, None] - key_positions
        visible = distance >= 0 if self.causal else torch.ones_like(distance, dtype=torch.bool)
        return visible if self.window is None else visible & (distance.abs() < self.window)


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, visibility: Visibility
) -> torch.Tensor:
    """One sequence, all `[tokens, heads, d]`. The last query stands at the last key."""
    note_usage("dense_attention", "reference")
    out = q.new_empty(*q.shape[:2], v.shape[-1])
    offset = len(k) - len(q)
    for row in range(0, len(q), QUERIES_PER_STEP):
        rows = slice(row, min(row + QUERIES_PER_STEP, len(q)))
        first, last = offset + rows.start, offset + rows.stop - 1
        start, stop = visibility.key_range(first, last, len(k))
        mask = None
        if last > first and (visibility.causal or visibility.window is not None):
            positions = torch.arange(len(k), device=q.device)
            mask = visibility.mask(positions[first : last + 1], positions[start:stop])
        step_q, step_k, step_v = (
            x.transpose(0, 1)[None] for x in (q[rows], k[start:stop], v[start:stop])
        )
        out[rows] = F.scaled_dot_product_attention(
            step_q, step_k, step_v, attn_mask=mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
    return out


def write_paged_cache(
    k: torch.Tensor, v: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
) -> None:
    """Stores `[tokens, kv_heads, d]` keys and values. A negative slot is skipped."""
    (tokens,) = torch.nonzero(slots >= 0, as_tuple=True)
    slots, page_size = slots[tokens], cache.shape[2]
    rows = torch.cat([k[tokens], v[tokens]], dim=-1)
    cache[slots // page_size, :, slots % page_size] = rows.to(cache.dtype)


def paged_attention(
    q: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    query_starts: Sequence[int],
    key_counts: Sequence[int],
    scale: float,
    visibility: Visibility,
) -> torch.Tensor:
    """Request `r` has queries `query_starts[r:r + 2]` and `key_counts[r]` keys in the cache."""
    page_size, key_width = cache.shape[2], q.shape[-1]
    out = q.new_zeros(*q.shape[:2], cache.shape[-1] - key_width)
    for request, (begin, end) in enumerate(pairwise(query_starts)):
        keys = key_counts[request]
        if begin == end or keys == 0:
            continue
        # Pages behind the window may belong to another request by now.
        start, _ = visibility.key_range(keys - (end - begin), keys - 1, keys)
        first_page = start // page_size
        pages = cache[block_table[request, first_page : cdiv(keys, page_size)].long()]
        rows = pages.transpose(1, 2).flatten(0, 1)[: keys - first_page * page_size].to(q.dtype)
        out[begin:end] = attend(
            q[begin:end], rows[..., :key_width], rows[..., key_width:], scale, visibility
        )
    return out
