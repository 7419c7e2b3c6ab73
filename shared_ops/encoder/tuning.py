"""Tile sizes, chosen on an H100 with the rows of `benchmarks/encoder.py`.

The times beside them are at 16 heads in bf16, of 80 unless they say otherwise.
"""

from typing import NamedTuple

import torch

from shared_ops.runtime.arithmetic import next_power_of_2
from shared_ops.runtime.devices import Gpu

_MIN_WIDTH = 16
_SHORT = 128  # the most keys in a segment that is bound by memory, not by arithmetic


def _width_for(columns: int) -> int:
    return max(_MIN_WIDTH, next_power_of_2(columns))


def split_head(head_size: int, arch: int = 90) -> tuple[int, int]:
    """Two power-of-two widths that cover a head: 64 + 16 for 72 or 80. The second may be 0."""
    whole = _width_for(head_size)
    rest = _width_for(head_size - whole // 2)
    # On sm10x, Triton is reported to miscompile two products into one accumulator (triton#10821).
    if rest >= whole // 2 or arch // 10 == 10:
        return whole, 0
    return whole // 2, rest


def short_now_and_later(longest: int, windowed: bool) -> tuple[bool, bool]:
    """Whether a call takes the tiles for short segments, and whether one of another length does.

    A window always does: a tile of fewer queries loads fewer keys that most of them cannot see.
    """
    return windowed or longest <= _SHORT, windowed or longest > _SHORT


class Tiles(NamedTuple):
    """For the portable kernel."""

    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    fixed_peak: bool = False  # for bfloat16 without a window only


def tiles(gpu: Gpu, head_size: int, dtype: torch.dtype, short: bool) -> Tiles:
    width = sum(split_head(head_size, gpu.arch))
    if dtype == torch.float32:
        return Tiles(32, 32 if width <= 128 else 16, 4, 1)
    if width > 128:
        return Tiles(64, 32, 4 if width <= 160 else 8, 2)
    if gpu.arch // 10 == 10:
        return Tiles(64, 64, 4, 2)
    if gpu.arch != 90:
        return _mma_tiles(gpu, width, short, fixed_peak=dtype == torch.bfloat16)
    if short:
        return Tiles(64, 64, 4, 1)
    # Capped so that two blocks fit a multiprocessor: 850 µs for 4 × 4096 tokens, 1060 without.
    return Tiles(128, 64, 8, 3, 128 if width <= 80 else None)


def _mma_tiles(gpu: Gpu, width: int, short: bool, fixed_peak: bool) -> Tiles:
    """Timed as sm80 code on the H100, under Triton 3.8."""
    if short:  # capped so that three blocks fit a multiprocessor: 81 µs for 256 × 64 tokens
        return Tiles(64, 64, 4, 2, 168 if width <= 80 else None)
    if width > 80:  # 733 µs for 2 × 4096 tokens in heads of 128; 847 with a running peak
        return Tiles(128, 32, 4, 3, fixed_peak=fixed_peak)
    # 32 queries a warp halve the reads of shared memory. 941 µs for 4 × 4096 tokens; 1036 with a
    # running peak; and 987 in two stages, which let two blocks share 100 KB.
    stages = 3 if gpu.shared_memory > 128 * 1024 else 2
    return Tiles(128, 64, 4, stages, fixed_peak=fixed_peak)


class HopperTiles(NamedTuple):
    """For the Hopper kernel."""

    blocks: int  # on a multiprocessor
    consumers: int  # warpgroups in a block, beside the producer
    keys: int
    stages: int
    registers: int  # for each consumer thread; the producer's get what is left


def hopper_tiles(head_size: int, short: bool) -> HopperTiles:
    if short:  # 68 µs for 256 × 64 tokens
        return HopperTiles(2, 1, 64, 3 if head_size <= 80 else 2, 168)
    if head_size <= 80:  # 640 µs for 4 × 4096 tokens; 170 for 16 × 1024 in heads of 64
        return HopperTiles(1, 3, 128, 3, 144)
    # Wider heads have no benchmark row: these are the most that registers and shared memory hold.
    if head_size <= 96:
        return HopperTiles(1, 3, 128, 2, 152)
    return HopperTiles(1, 2, 128, 2, 216)
