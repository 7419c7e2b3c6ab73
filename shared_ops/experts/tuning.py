"""The expert kernels' tiles. They are sized by registers, and have not been measured."""

from typing import NamedTuple

SCRATCH_BYTES = 384 << 20
MAX_PAIRS = 1 << 18  # at a time, so that their tiles fit a grid's second dimension
GROUPED_PAIRS = 1024
SUMMED_COLUMNS = 1024


class Tile(NamedTuple):
    pairs: int
    rows: int  # of the weights
    depth: int


FEW_PAIRS, MANY_PAIRS = Tile(16, 64, 64), Tile(64, 64, 64)


def tile(pairs: int, experts: int) -> Tile:
    """Each tile decodes its expert's weights anew, so most experts should need only one."""
    return FEW_PAIRS if pairs <= experts * FEW_PAIRS.pairs // 2 else MANY_PAIRS


def tokens_at_a_time(topk: int, hidden: int, inner: int) -> int:
    """Scratch memory holds each pair's 16-bit activations and answer, and its place in order."""
    return max(1, min(MAX_PAIRS, SCRATCH_BYTES // (2 * (hidden + inner) + 4)) // topk)
