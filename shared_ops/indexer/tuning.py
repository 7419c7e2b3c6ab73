"""Tile sizes for the indexer's kernels, measured on an H100: `python -m benchmarks indexer`."""

from shared_ops.runtime.arithmetic import cdiv, next_power_of_2
from shared_ops.runtime.devices import Gpu, triton_version

# The scores of as many tokens as fit are held at a time.
SCRATCH_BYTES = 384 << 20
KEYS_PER_TILE = 64
# The most tokens that share a tile of keys.
LARGEST_GROUP = 8
# The scores that a program sifts for candidates at a time, and the most programs to a row.
_TOPK_STEP = 4096
_MOST_TOPK_PARTS = 16


def score_shapes(heads: int, dim: int, page_size: int) -> dict[str, int]:
    """The constants that both scoring kernels take."""
    return {
        "HEADS": heads,
        "DIM": dim,
        "PAGE": page_size,
        "BLOCK_H": max(16, next_power_of_2(heads)),
        "BLOCK_K": KEYS_PER_TILE,
    }


def _has_wide_tiles(gpu: Gpu) -> bool:
    """They spare decoding, but two programs of 64 KB must fit a multiprocessor.

    The interpreter takes them too, so that tests without a GPU reach their code.
    """
    return not gpu.converts_e4m3 and (gpu.shared_memory > 128 << 10 or not gpu.arch)


def portable_scores(gpu: Gpu, padded_heads: int) -> dict[str, int]:
    """As sm80 code at 64 heads, wide tiles take 19% off prefill and 17% off decode.

    Triton keeps the queries in registers only if two products share them, so a tile that needs
    decoding is multiplied in halves. At 32 heads they may stay in shared memory, if there is room.
    """
    wide = _has_wide_tiles(gpu)
    in_halves = not gpu.converts_e4m3 and (padded_heads >= 64 or not wide)
    return {
        "GROUP": min(4, max(1, (256 if wide else 128) // padded_heads)),
        "GROUP_STEP": KEYS_PER_TILE // (2 if in_halves else 1),
        "LONE_BLOCK_K": KEYS_PER_TILE * (2 if wide and padded_heads <= 64 else 1),
        "num_stages": 3,
    }


def hopper_scores(padded_heads: int) -> dict[str, int]:
    """A thread holds a quarter of its group's head weights, and has room for 64.

    Three programs fit a multiprocessor at 168 registers. Given more, the assembler holds all the
    tokens' products at once and sums none of them while the tensor cores work.
    """
    return {"GROUP": min(LARGEST_GROUP, 256 // padded_heads), "STAGES": 4, "maxnreg": 168}


def score_splits(gpu: Gpu, tokens: int, capacity: int) -> tuple[int, int]:
    """How many programs a token gets, and the fewest keys for which one is worth starting.

    Under a CUDA graph `capacity` is far above the real lengths, and the second number keeps a large
    batch from being cut into programs that spend their time loading queries.
    """
    min_span = KEYS_PER_TILE * min(32, max(2, tokens // 8))
    two_waves = gpu.multiprocessors * (4 if _has_wide_tiles(gpu) else 6)
    to_fill_gpu = min(two_waves // tokens, capacity // min_span)
    # One long request must be shared out. In a prefill, shorter spans trim the tail by 2 to 3%.
    longest_span = 4096 if tokens > 512 else 8192
    return max(1, to_fill_gpu, capacity // longest_span), min_span


def topk_tile(topk: int) -> int:
    """The scores that top-k holds in registers. Its candidates usually fill under half of that."""
    return max(8192, next_power_of_2(3 * topk))


def topk_shapes(gpu: Gpu, tile: int) -> dict[str, int]:
    """A thread holds at most 32 scores. At 64 registers, two programs fit a multiprocessor."""
    warps = min(32, tile // 512)
    return {
        "TILE": tile,
        "MOST_HELD": _most_held(tile),
        "BITS": 9 if _histograms_are_atomic() else 5,
        "THREADS": 32 * warps,
        "STEP": _TOPK_STEP,
        "PARTS": _MOST_TOPK_PARTS,
        "num_warps": warps,
        "num_stages": 1,
        **({"maxnreg": 64} if gpu.arch else {}),  # an option of NVIDIA's only
    }


def _histograms_are_atomic() -> bool:
    """Older Tritons count with warp votes, at a cost that grows with the bins."""
    return (triton_version() or (0, 0)) >= (3, 8)


def _most_held(tile: int) -> int:
    """Two tiles, as far as 1024 threads hold them at 32 scores each."""
    return min(2 * tile, 32 * 1024)


def longest_held_row(gpu: Gpu, tokens: int, tile: int) -> int:
    """More than a tile, where few programs could share a row.

    On an H200, that takes 7% off a decode of 48 requests with 12,800 keys.
    """
    few_parts = gpu.multiprocessors // tokens <= 2
    return _most_held(tile) if few_parts and _histograms_are_atomic() else tile


def topk_parts(gpu: Gpu, tokens: int, capacity: int) -> int:
    """How many programs may share a row."""
    return max(1, min(gpu.multiprocessors // tokens, cdiv(capacity, _TOPK_STEP), _MOST_TOPK_PARTS))
