"""Tile sizes for the indexer's kernels, measured on an H100: `python -m benchmarks indexer`."""

from typing import NamedTuple

from shared_ops.runtime.arithmetic import next_power_of_2
from shared_ops.runtime.devices import Gpu

# The scores of as many tokens as fit are held at a time.
SCRATCH_BYTES = 384 << 20
KEYS_PER_TILE = 64
# A scoring program takes at most about this many keys, so that one long request is shared out.
KEYS_PER_PROGRAM = 8192
PROGRAMS_PER_MULTIPROCESSOR = 6
PORTABLE_STAGES = 3
# Three programs fit a multiprocessor at 168 registers. Given more, the assembler holds all four
# tokens' products at once and sums none of them while the tensor cores work.
HOPPER_SCORES = {"GROUP": 4, "STAGES": 4, "maxnreg": 168}


class TopkTiles(NamedTuple):
    scores: int
    warps: int


def score_shapes(heads: int, dim: int, page_size: int) -> dict[str, int]:
    """The constants that both scoring kernels take."""
    return {
        "HEADS": heads,
        "DIM": dim,
        "PAGE": page_size,
        "BLOCK_H": max(16, next_power_of_2(heads)),
        "BLOCK_K": KEYS_PER_TILE,
    }


def portable_group(padded_heads: int) -> int:
    """Tokens that share a tile of keys. Over 128 columns, registers cost decode a tenth."""
    return min(4, max(1, 128 // padded_heads))


def score_splits(gpu: Gpu, tokens: int, capacity: int) -> tuple[int, int]:
    """How many programs a token gets, and the fewest tiles for which one is worth starting.

    Under a CUDA graph `capacity` is far above the real lengths, and the second number keeps a large
    batch from being cut into programs that spend their time loading queries.
    """
    min_tiles = min(32, max(2, tokens // 8))
    to_fill_gpu = gpu.multiprocessors * PROGRAMS_PER_MULTIPROCESSOR // tokens
    worthwhile = capacity // (min_tiles * KEYS_PER_TILE)
    return max(1, min(to_fill_gpu, worthwhile), capacity // KEYS_PER_PROGRAM), min_tiles


def topk_tiles(gpu: Gpu, padded_topk: int) -> TopkTiles:
    """Each pass keeps top-k of a tile's scores, so a tile must be 4 × top-k to shrink its input.

    A thread holds 64 scores.
    """
    scores = max(32768 if gpu.arch else 8192, 4 * padded_topk)
    return TopkTiles(scores, warps=scores // 2048)
