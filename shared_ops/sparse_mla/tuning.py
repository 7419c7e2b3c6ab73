"""Tile sizes and the split of the top-k. `python -m benchmarks` measured those for sm90."""

from typing import NamedTuple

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


def portable_tiling(gpu: Gpu, heads: int, fp8: bool) -> Tiling:
    """The other GPUs get the nearest tiling that fits their shared memory."""
    if gpu.shared_memory < 100_000:
        return Tiling(16, 16, 4, 2, 1)
    # With no more rows than heads, Triton has every warp repeat the whole first product.
    if heads > 16 and gpu.shared_memory > 160_000:
        return Tiling(32, 64, 8 if fp8 else 4, 2, 1 if fp8 else gpu.shared_memory // 115_000)
    return Tiling(16, 32, 4, 2, 2 if fp8 else gpu.shared_memory // 57_000)


def divide(
    tokens: int, head_blocks: int, topk: int, tiling: Tiling, capacity: int
) -> tuple[int, int]:
    """The leading tokens that run whole, and the columns that a program takes of the others.

    Those would leave much of a last wave of `capacity` programs idle.
    """
    waves, rest = divmod(tokens * head_blocks, capacity)
    if not rest or waves > MAX_WAVES_WITH_A_TAIL or topk <= tiling.rows:
        return tokens, topk
    whole, tiles = waves * capacity // head_blocks, -(-topk // tiling.rows)
    part = _tiles_a_part((tokens - whole) * head_blocks, capacity, tiles, tiling.compute_bound)
    return whole if part < tiles else tokens, part * tiling.rows


def _tiles_a_part(programs: int, capacity: int, tiles: int, uneven: bool) -> int:
    """Equal parts may leave multiprocessors idle.

    With `uneven` the parts shrink, and those multiprocessors work through the short remainders,
    which a grid starts last. That gains nothing where memory is the limit.
    """
    splits = max(1, min(capacity // programs, MAX_SPLITS))
    size, idle = -(-tiles // splits), capacity - splits * programs
    if not uneven or idle <= 0 or splits == MAX_SPLITS:
        return size
    turns = -(-programs // idle)
    # The least for which: size + overhead ≥ turns · (tiles − splits · size + overhead)
    shrunk = -(-(turns * tiles + (turns - 1) * _PROGRAM_OVERHEAD) // (turns * splits + 1))
    return shrunk if shrunk < min(size - 1, tiles - _PROGRAM_OVERHEAD) else size


def hopper_tiling(heads: int, fp8: bool) -> Tiling:
    return Tiling(16 if heads <= 16 else 32 if heads <= 32 else 64, 64, 4, 2, 1, compute_bound=fp8)


def paired_tiling(heads: int, fp8: bool) -> Tiling | None:
    """For long batches of few heads: while one block starts, ends or waits, another computes."""
    if heads > 16 or fp8:
        return None
    return Tiling(8 if heads <= 8 else 16, 64, 4, 1, 2)


def hopper_resources(tiling: Tiling, fp8: bool) -> dict[str, int]:
    """Widening fp8 takes more gathering warps or, where they do not fit, more registers."""
    if tiling.heads == 64:
        return {"FOLLOW_REGISTERS": 176 if fp8 else 184, "GATHER_REGISTERS": 112 if fp8 else 72}
    if tiling.resident == 2:
        resources = {"TILES": 5, "GATHER_WARPS": 4, "GATHER_REGISTERS": 48, "maxnreg": 128}
    elif fp8:
        tiles = 6 if tiling.heads > 16 else 8
        resources = {"TILES": tiles, "GATHER_WARPS": 8, "GATHER_REGISTERS": 112}
    else:
        resources = {"TILES": 8, "GATHER_WARPS": 4, "GATHER_REGISTERS": 168}
    return {"BLOCK_H": tiling.heads, **resources}
