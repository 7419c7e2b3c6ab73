"""The values that the pooling backends receive. A call's arguments have been checked."""

from typing import NamedTuple

from torch import Tensor

from shared_ops.rope.call import NormRope


class PoolState(NamedTuple):
    """Where `gated_pool` keeps a request's latest tokens for its later steps.

    Position p of request r stands in block `table[r, p // page_size]`, at row `p % rows`. So a
    block is a page if `rows` is `page_size`, and a ring of its page's last tokens if it is less.
    No row is read before it is written, so a block needs no clearing. From whole pages, though not
    from rings, a request may read what another writes in the same call.

    Attributes:
        values, scores: `[blocks, rows, width]`, strided at will but for the last dimension, in the
            inputs' dtype or float32. They hold the inputs as they came, without the bias.
        table: int32 or int64 `[requests, pages]`. A block outside the pool is not written, and an
            entry that needs one is NaN. Two requests may not write to the same block.
        page_size: The positions that one column of the table covers. With None, the first covers
            them all: one ring for each request.
    """

    values: Tensor
    scores: Tensor
    table: Tensor
    page_size: int | None = None


class PoolCall(NamedTuple):
    values: Tensor
    scores: Tensor
    bias: Tensor
    state: PoolState
    positions: Tensor
    request_ids: Tensor
    overlap: bool
    steps: NormRope
    out: Tensor

    @property
    def ratio(self) -> int:
        return self.bias.shape[0]

    @property
    def members(self) -> int:
        """The tokens that one entry pools."""
        return self.ratio * (1 + self.overlap)

    @property
    def saves_first(self) -> bool:
        """A ring is read first, since a long step's end takes the rows that its start needs."""
        page_size = self.state.page_size
        return page_size is not None and self.state.values.shape[1] >= page_size
