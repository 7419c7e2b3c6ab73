"""Tile sizes. The times beside them are an H100's, at 16 heads of 80 in bf16."""

from typing import NamedTuple

from shared_ops.runtime.devices import Gpu

_MIN_WIDTH = 16
_SHORT = 128  # keys in a segment that is bound by memory, not by arithmetic


def _width_for(columns: int) -> int:
    return max(_MIN_WIDTH, 1 << (columns - 1).bit_length())


def split_head(head_size: int, arch: int = 90) -> tuple[int, int]:
    """Two power-of-two widths that cover a head: 64 + 16 for 72 or 80. The second may be 0."""
    whole = _width_for(head_size)
    rest = _width_for(head_size - whole // 2)
    # On sm10x, Triton is reported to miscompile two products into one accumulator (triton#10821).
    if rest >= whole // 2 or arch // 10 == 10:
        return whole, 0
    return whole // 2, rest


class Tiles(NamedTuple):
    """For the portable kernel."""

    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


def choose_tiles(gpu: Gpu, head_size: int, element_size: int, longest: int) -> Tiles:
    width = sum(split_head(head_size, gpu.arch))
    if element_size == 4:
        return Tiles(32, 32 if width <= 128 else 16, 4, 1)
    if width > 128:
        return Tiles(64, 32, 4 if width <= 160 else 8, 2)
    if gpu.arch != 90:
        return Tiles(64, 64, 4, 2)
    if longest <= _SHORT:
        return Tiles(64, 64, 4, 1)
    # Capped so that two blocks fit a multiprocessor: 850 µs for 4 × 4096 tokens, 1060 without.
    return Tiles(128, 64, 8, 3, 128 if width <= 80 else None)


class Pipeline(NamedTuple):
    """For the Hopper kernel."""

    blocks: int  # on a multiprocessor
    warpgroups: int  # that attend, in a block
    keys: int
    stages: int
    registers: int  # for each attending thread; the loading ones get what is left


def choose_pipeline(head_size: int, longest: int) -> Pipeline:
    if longest <= _SHORT:
        return Pipeline(2, 1, 64, 3 if head_size <= 80 else 2, 168)
    if head_size <= 80:
        return Pipeline(1, 3, 128, 3, 144)
    if head_size <= 96:
        return Pipeline(1, 3, 128, 2, 152)
    return Pipeline(1, 2, 128, 2, 216)
