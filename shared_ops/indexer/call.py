"""What every scoring backend is given."""

from typing import NamedTuple

import torch


class PagedKeys(NamedTuple):
    """Token t sees the first `key_counts[t]` keys of row `request_ids[t]` of the block table."""

    cache: torch.Tensor
    block_table: torch.Tensor
    request_ids: torch.Tensor
    key_counts: torch.Tensor
    max_keys: int

    @property
    def capacity(self) -> int:
        """The most keys that any token can see."""
        return min(self.max_keys, self.block_table.shape[1] * self.cache.shape[1])

    def of_tokens(self, tokens: slice) -> "PagedKeys":
        return self._replace(
            request_ids=self.request_ids[tokens], key_counts=self.key_counts[tokens]
        )
