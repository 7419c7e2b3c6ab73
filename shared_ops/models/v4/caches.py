"""What an engine hands a DeepSeek V4 attention layer in each step: its caches, and the batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shared_ops import PoolState, positions_to_slots


class Pages(NamedTuple):
    """A request's row n is in page `table[request, n // page size]` of the cache."""

    cache: torch.Tensor  # [pages, page size, row]
    table: torch.Tensor  # [requests, pages]

    def slots(self, rows: torch.Tensor, request_ids: torch.Tensor) -> torch.Tensor:
        """Of int32 row numbers [tokens, columns]; -1 for a negative one, and for padding."""
        return positions_to_slots(rows, self.table, request_ids, self.cache.shape[1])


class Pooled(NamedTuple):
    """A compressor's finished entries, and the tokens that it has yet to pool."""

    pages: Pages
    state: PoolState


class Caches(NamedTuple):
    request_ids: torch.Tensor  # int32 [tokens], each token's row of every table; -1 for padding
    max_length: int  # a bound on the requests' lengths; in a CUDA graph, the context length
    window: Pages
    entries: Pooled | None = None  # at ratios 4 and 128
    index_keys: Pooled | None = None  # at ratio 4
    long_chunks: Sequence[slice] = ()  # the tokens of each, in a step that prefills


@dataclass
class Reach:
    """The rows that each token writes and sees. It depends on nothing but the positions."""

    positions: torch.Tensor
    window: torch.Tensor  # int32 [tokens, window]: its own position, then the earlier ones
    window_counts: torch.Tensor  # int32 [tokens]
    entry_counts: dict[int, torch.Tensor]  # by ratio, int32 [tokens]
    closed_entries: dict[int, torch.Tensor]  # by ratio, int32 [tokens, 1]; -1 if it closes none

    @classmethod
    def of(cls, positions: torch.Tensor, window: int, ratios: Iterable[int]) -> "Reach":
        """Once a step, for all the layers. It can be captured."""
        lengths = positions.int() + 1
        steps_back = torch.arange(1, window + 1, dtype=torch.int32, device=positions.device)
        counts = {ratio: lengths // ratio for ratio in sorted(set(ratios)) if ratio}
        closed = {
            ratio: (count * (lengths % ratio == 0) - 1)[:, None] for ratio, count in counts.items()
        }
        return cls(
            positions, lengths[:, None] - steps_back, lengths.clamp(max=window), counts, closed
        )
