"""Tile sizes for the indexer's kernels."""

from typing import NamedTuple

from shared_ops.runtime.devices import Gpu

# The scores of as many tokens as fit are held at a time.
SCRATCH_BYTES = 384 << 20
# A scoring program takes at most about this many keys, so that one long request is shared out.
KEYS_PER_PROGRAM = 16384
PROGRAMS_PER_MULTIPROCESSOR = 16


class ScoreTiles(NamedTuple):
    group: int  # neighbouring tokens that share a tile of keys
    keys: int
    min_tiles: int  # a program with fewer would spend its time loading queries
    warps: int
    stages: int


class TopkTiles(NamedTuple):
    scores: int
    warps: int


def score_tiles(gpu: Gpu, padded_heads: int) -> ScoreTiles:
    group = min(4, max(1, 128 // padded_heads))
    return ScoreTiles(group, keys=64, min_tiles=2, warps=4, stages=4 if gpu.arch else 2)


def topk_tiles(gpu: Gpu, padded_topk: int) -> TopkTiles:
    """A round keeps at most a quarter of a tile, and a thread holds 64 scores."""
    scores = max(32768 if gpu.arch else 8192, 4 * padded_topk)
    return TopkTiles(scores, warps=scores // 2048)
