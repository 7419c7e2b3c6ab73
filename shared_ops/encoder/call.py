"""What the backends receive, and its segments on the host for those that slice by them."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import torch


class EncoderCall(NamedTuple):
    """Checked arguments, none of them empty. A backend fills all of `out`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    cu_seqlens: torch.Tensor | None  # None for the batched layout, as is the next
    cu_seqlens_k: torch.Tensor | None
    longest: int  # a guess at the most keys in a segment, for tuning only
    scale: float
    window: tuple[int, int] | None = None  # neither side is negative, or exceeds the tokens
    sinks: torch.Tensor | None = None


def lengths_from_offsets(offsets: Sequence[int], tokens: int, name: str) -> list[int]:
    """Turn cumulative offsets into lengths, refusing offsets that do not describe `tokens` rows."""
    if offsets[0] != 0:
        raise ValueError(f"{name} must start at 0, not {offsets[0]}: pass offsets, not lengths")
    lengths = [end - start for start, end in pairwise(offsets)]
    if min(lengths, default=0) < 0:
        entry = next(i for i, length in enumerate(lengths) if length < 0) + 1
        raise ValueError(
            f"{name} must not decrease, but entry {entry} is {offsets[entry]} "
            f"after {offsets[entry - 1]}"
        )
    if offsets[-1] > tokens:
        raise ValueError(f"{name} ends at {offsets[-1]}, past the last of {tokens} tokens")
    return lengths


class Run(NamedTuple):
    """Neighbouring segments of one size: an ordinary batch inside the packed tensors."""

    segments: int
    query_rows: slice
    key_rows: slice

    def batches(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """This run's `[segments, length, heads, d]` views of the four packed tensors."""
        q, out = (x[self.query_rows].unflatten(0, (self.segments, -1)) for x in (q, out))
        k, v = (x[self.key_rows].unflatten(0, (self.segments, -1)) for x in (k, v))
        return q, k, v, out


def equal_runs(query_lengths: Sequence[int], key_lengths: Sequence[int]) -> Iterator[Run]:
    """Group the segments into runs, leaving out those that have no query or no key."""
    query_start = key_start = 0
    for (queries, keys), group in groupby(zip(query_lengths, key_lengths, strict=True)):
        count = len(list(group))
        query_end, key_end = query_start + count * queries, key_start + count * keys
        if queries and keys:
            yield Run(count, slice(query_start, query_end), slice(key_start, key_end))
        query_start, key_start = query_end, key_end
