"""Tile sizes and the split of the top-k. `python -m benchmarks` measured those for sm90."""

from functools import cache
from typing import NamedTuple

from shared_ops.runtime.devices import Gpu

MAX_SPLITS = 32


class Tiling(NamedTuple):
    heads: int  # of one program
    rows: int  # of one gathered tile
    warps: int
    stages: int
    resident: int  # programs that a multiprocessor runs at once


def portable_tiling(gpu: Gpu, heads: int, fp8: bool) -> Tiling:
    """The other GPUs get the nearest tiling that fits their shared memory."""
    if gpu.shared_memory < 100_000:
        return Tiling(16, 16, 4, 2, 1)
    # With no more rows than heads, Triton has every warp repeat the whole first product.
    if heads > 16 and gpu.shared_memory > 160_000:
        return Tiling(32, 64, 8, 2, 1 if fp8 else gpu.shared_memory // 115_000)
    return Tiling(16, 32, 4, 2, 2 if fp8 else gpu.shared_memory // 57_000)


def split_size(programs: int, capacity: int, topk: int, rows: int) -> int:
    """The columns that one program takes, so that few tokens still fill the GPU."""
    tiles = max(1, -(-topk // rows))
    if programs >= 2 * capacity:
        return tiles * rows
    return rows * _fastest_split(programs, capacity, tiles)


@cache
def _fastest_split(programs: int, capacity: int, tiles: int) -> int:
    def cost(size: int) -> int:
        # In tiles: a program costs about 3 to start and finish, and the merge 2.
        splits = -(-tiles // size)
        waves = -(-programs * splits // capacity)
        return waves * (size + 3) + 2 * (splits > 1)

    return min((-(-tiles // splits) for splits in range(1, MAX_SPLITS + 1)), key=cost)
