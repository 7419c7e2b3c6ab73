"""Tile sizes and the split of the top-k.

They were measured on an H100, with `python -m benchmarks sparse_decode sparse_prefill`.
"""

from math import gcd
from typing import NamedTuple

from shared_ops.runtime.arithmetic import cdiv, round_up
from shared_ops.runtime.devices import Gpu

MAX_SPLITS = 32
MAX_WAVES_WITH_A_TAIL = 4  # past this, the tail gains less than its launches cost
_PROGRAM_OVERHEAD = 3  # what starting and finishing a program costs, in tiles


class Tiling(NamedTuple):
    heads: int  # of one program
    rows: int  # of one gathered tile
    warps: int
    stages: int
    resident: int  # programs that a multiprocessor runs at once
    compute_bound: bool = False
    jobs: int = 1  # the most that one program takes in turn


def portable_tiling(gpu: Gpu, heads: int, scale_group: int | None) -> Tiling:
    """The other GPUs get the nearest tiling that fits their shared memory."""
    if gpu.shared_memory < 100_000:
        return Tiling(16, 16, 4, 2, 1)
    if scale_group:
        return _scaled_tiling(gpu, heads, scale_group)
    # With no more rows than heads, Triton has every warp repeat the whole first product.
    if heads > 16 and gpu.shared_memory > 160_000:
        return Tiling(32, 64, 4, 2, gpu.shared_memory // 115_000)
    return Tiling(16, 32, 4, 2, gpu.shared_memory // 57_000)


def _scaled_tiling(gpu: Gpu, heads: int, scale_group: int) -> Tiling:
    """Two blocks, wherever they fit: 16 × 32 takes 40 KiB, 16 × 64 takes 61 and 32 × 64 takes 81.

    The times are for fp8_ds_mla at batch 120, with the H100 held to the older GPU's blocks.
    """
    roomy, wide_tiles = gpu.shared_memory > 160_000, portable_tile_width(scale_group) == 128
    if heads > 16 and roomy:  # fp8_dsv4 at batch 1 / 128: 22 / 100 µs, and 39 / 116 with 64 rows
        return Tiling(32, 64 if wide_tiles else 32, 4, 2, 2)
    # Eight warps need wide tiles. 64 heads: 309 µs, against 358 with four, and 371 at 16 × 32.
    if heads > 16 and wide_tiles:
        return Tiling(32, 64, 8, 2, 1)
    if roomy and wide_tiles:  # 98 µs, against 113 with 32 rows; fp8_dsv4 gains nothing
        return Tiling(16, 64, 4, 2, 2)
    return Tiling(16, 32, 4, 2, 2)


def portable_tile_width(scale_group: int | None) -> int:
    """Slim tiles give each thread few rows, and so few addresses to work out.

    A scale applies to a whole tile's product, so a tile lies within one scale group.
    """
    return 64 if scale_group is None else gcd(scale_group, 128)


def split_topk(
    tokens: int, head_blocks: int, topk: int, tiling: Tiling, capacity: int
) -> tuple[int, int]:
    """The leading tokens that run unsplit, and the columns that a program takes of the others.

    Those would leave much of a last wave of `capacity` programs idle.
    """
    waves, rest = divmod(tokens * head_blocks, capacity)
    if not rest or waves > MAX_WAVES_WITH_A_TAIL or topk <= tiling.rows:
        return tokens, topk
    unsplit, tiles = waves * capacity // head_blocks, cdiv(topk, tiling.rows)
    size = _tiles_a_split((tokens - unsplit) * head_blocks, capacity, tiles, tiling.compute_bound)
    return unsplit if size < tiles else tokens, size * tiling.rows


def _tiles_a_split(programs: int, capacity: int, tiles: int, uneven: bool) -> int:
    """Equal splits may leave multiprocessors idle.

    With `uneven` the splits shrink, and those multiprocessors work through the short remainders,
    which a grid starts last. That gains nothing where memory is the limit.
    """
    splits = max(1, min(capacity // programs, MAX_SPLITS))
    size, idle = cdiv(tiles, splits), capacity - splits * programs
    if not uneven or idle <= 0 or splits == MAX_SPLITS:
        return size
    turns = cdiv(programs, idle)
    # The least for which: size + overhead ≥ turns · (tiles − splits · size + overhead)
    shrunk = cdiv(turns * tiles + (turns - 1) * _PROGRAM_OVERHEAD, turns * splits + 1)
    return shrunk if shrunk < min(size - 1, tiles - _PROGRAM_OVERHEAD) else size


def hopper_tiling(heads: int, scaled: bool) -> Tiling:
    return Tiling(
        16 if heads <= 16 else 32 if heads <= 32 else 64, 64, 4, 2, 1, compute_bound=scaled
    )


def _paired_tiling(heads: int) -> Tiling:
    return Tiling(8 if heads <= 8 else 16, 64, 4, 1, 2)


def long_batch_tiling(heads: int, scaled: bool) -> Tiling | None:
    """While one token starts, ends or waits, another computes.

    With few heads, two blocks share a multiprocessor. With many, a program takes several jobs:
    that gains 7% at top-512, but costs a short batch 5%, and one over fp8 rows up to 20%.
    """
    if scaled or 16 < heads <= 32:
        return None
    if heads > 32:
        return hopper_tiling(heads, scaled)._replace(jobs=16)
    return _paired_tiling(heads)


def hopper_programs(jobs: int, tiling: Tiling, capacity: int) -> int:
    """Whole waves of them, as few as leave each at most `tiling.jobs`."""
    return min(jobs, capacity * cdiv(jobs, capacity * tiling.jobs))


def hopper_resources(tiling: Tiling, scaled: bool, row_scales: bool) -> dict[str, int]:
    """Widening fp8 takes more producer warps or, where they do not fit, more registers."""
    if tiling.heads == 64:
        return {
            "RING": 6 if scaled else 8,
            "RIGHT_REGISTERS": 176 if scaled else 184,
            "PRODUCER_REGISTERS": 120 if scaled else 72,
            "PERSISTENT": tiling.jobs > 1,
        }
    if tiling.resident == 2:
        resources = {"RING": 5, "PRODUCER_WARPS": 4, "PRODUCER_REGISTERS": 48, "maxnreg": 128}
    elif scaled:
        tiles = 6 if row_scales and tiling.heads > 16 else 8
        resources = {"RING": tiles, "PRODUCER_WARPS": 8, "PRODUCER_REGISTERS": 112}
    else:
        resources = {"RING": 8, "PRODUCER_WARPS": 4, "PRODUCER_REGISTERS": 168}
    return {"BLOCK_H": tiling.heads, **resources}


def ampere_tiling(gpu: Gpu, heads: int, two_caches: bool = False) -> Tiling:
    """At 16 heads, blocks of 44 KiB hide each other's waits, and a third stage took 16% longer.

    At 32, a third stage takes a fifth off, and needs 127 KiB. With two caches it spills on sm80.
    """
    if heads <= 16:
        return Tiling(16, 16, 4, 2, min(gpu.shared_memory // 47_000, 3))  # registers allow three
    return Tiling(32, 32, 8, 3 if gpu.shared_memory > 130_000 and not two_caches else 2, 1)


def ampere_fp8_tiling(heads: int) -> Tiling:
    """A step reads two stages while the third fills.

    At 16 heads and batch 48 on an H200, two programs of four warps took 38 µs, and one of eight 50.
    With 32 heads, four warps would spill.
    """
    return Tiling(16, 16, 4, 3, 2) if heads <= 16 else Tiling(32, 32, 8, 3, 1)


# Where neighbours share nothing, the launches that find so take about 20 µs.
MIN_SHARED_TOKENS = 1024
MIN_SHARED_COLUMNS = 1024
MIN_SHARED_SELECTIONS = 3072 * 2048
# The unions of 4096 tokens at top-2048 took 58 µs. Blocks of 512 or 2048 took 64 to 78.
UNION_BLOCK = 1024
UNION_REGISTERS = 64


class Grouping(NamedTuple):
    """How neighbouring tokens share their gathers."""

    tokens: int
    together: Tiling
    alone: Tiling
    # A union of this many times one token's rows costs as much as its tokens alone.
    break_even: float

    def longest_union(self, columns: int) -> int:
        """With a margin: the tokens of a few longer ones would make a short wave of their own."""
        return int(columns * self.break_even * 1.1)

    def groups_of(self, tokens: int, gpu: Gpu) -> int:
        """The tokens of a last wave that would be mostly idle are faster alone."""
        groups = tokens // self.tokens
        waves, rest = divmod(groups, gpu.multiprocessors)
        return groups - rest if waves and rest * self.break_even < gpu.multiprocessors else groups

    def least_overlap(self, groups: int, gpu: Gpu) -> float:
        """The share of rows that neighbours must have in common, if all their others differ."""
        busy = groups / round_up(max(groups, 1), gpu.multiprocessors)
        return 1 - (self.break_even * busy - 1) / (self.tokens - 1)


def ampere_grouping(gpu: Gpu, heads: int) -> Grouping | None:
    """With two stages, pairs of tokens with 16 heads gain nothing at 80% overlap."""
    together, alone = ampere_tiling(gpu, 32), ampere_tiling(gpu, heads)
    if heads <= 8:
        return Grouping(4, together, alone, 2.4)
    return Grouping(2, together, alone, 1.35) if heads <= 16 and together.stages > 2 else None


def hopper_grouping(heads: int) -> Grouping | None:
    """Pairs of tokens with 32 heads gained 11% at 80% overlap, but lost up to 4% without."""
    if heads > 16:
        return None
    alone = _paired_tiling(heads)
    break_even = {8: 3.8, 16: 2.15}[alone.heads]
    return Grouping(64 // alone.heads, hopper_tiling(64, False), alone, break_even)
