"""Tile sizes for the Jet kernels, from the GPU and the layer's shape but never the token count.

Each was chosen on an H100 with a row of `benchmarks/jet_kernels.py`, in bf16 at Jet-Nemotron 2B's
widths. Other GPUs take the same sizes, cut to fit their shared memory. Their code has been timed
on the H100 only.
"""

from typing import Any, NamedTuple

import torch

from shared_ops.runtime.arithmetic import cdiv, next_power_of_2, round_up
from shared_ops.runtime.devices import Gpu

Tuning = dict[str, Any]

# Three programs of four warps fit a multiprocessor's registers under this cap.
_THREE_PROGRAMS = {"maxnreg": 168}
# "Gated delta rule prefill": 308 µs for 1 × 16384 tokens, and 230 for 8 × 2048.
HOPPER_PREPARE: Tuning = {"num_warps": 4, **_THREE_PROGRAMS}
# "Convolution, recurrence and norm": 30.6 µs at batch 32.
HOPPER_TAPS: Tuning = {"BLOCK_T": 32, "BLOCK_N": 128, "num_warps": 8}
WINDOW_CHANNELS = 256
_MIN_TILE = 16  # of a tensor-core product
_INTERPRETED_ROWS = 64  # of the state: the interpreter's time goes by the program, not by its size


def _tile(size: int, most: int) -> int:
    return max(_MIN_TILE, min(most, next_power_of_2(size)))


def _stages(gpu: Gpu, stage_bytes: int, most: int, reserved: int = 0) -> int:
    return max(1, min(most, (gpu.shared_memory - reserved) // stage_bytes))


def convolve(gpu: Gpu, dtype: torch.dtype, features: int, taps: int) -> Tuning:
    wide = dtype == torch.float32
    tokens, columns, depth, warps = (32, 128, 32, 4) if wide else (128, 256, 64, 8)
    if gpu.arch != 90:  # without wgmma, 256 columns overflow the registers: 30 KB of spills on sm80
        columns = 128
    channels = max(_MIN_TILE, columns // next_power_of_2(taps))
    bytes_per_depth = (tokens + channels * taps) * dtype.itemsize
    deepest = next_power_of_2(gpu.shared_memory // (4 * bytes_per_depth))  # leaves two stages
    depth = _tile(features, min(depth, deepest))
    return {
        "BLOCK_T": tokens,
        "BLOCK_C": channels,
        "BLOCK_R": depth,
        "num_warps": warps,
        "num_stages": _stages(gpu, bytes_per_depth * depth, 3),
    }


def features_fit_registers(channels: int, features: int, taps: int) -> bool:
    return taps == 4 and channels % 32 == 0 and features in (128, 256, 384, 512)


def hopper_convolution_grid(gpu: Gpu, tokens: int, channels: int) -> tuple[tuple[int, int], int]:
    """The grid, and how many blocks of channels each program takes: 155 µs for 8192 tokens."""
    tiles, blocks = cdiv(tokens, 128), channels // 32

    def duration(blocks_each: int) -> int:
        waves = cdiv(tiles * cdiv(blocks, blocks_each), gpu.multiprocessors)
        return waves * (blocks_each + 3)  # a program's start costs as much as three blocks

    choices = {cdiv(blocks, splits) for splits in (1, 2, 3, 4, 6, 8, 12, 24, 96)}
    blocks_each = min(choices, key=duration)
    return (tiles, cdiv(blocks, blocks_each)), blocks_each


def taps_fit_registers(channels: int, features: int) -> bool:
    return channels % HOPPER_TAPS["BLOCK_N"] == 0 and features <= 512


def generate_taps(gpu: Gpu, dtype: torch.dtype, features: int) -> Tuning:
    tokens, columns = 32, 128
    depth = _tile(features, 128 // dtype.itemsize)
    return {
        "BLOCK_T": tokens,
        "BLOCK_N": columns,
        "BLOCK_R": depth,
        "num_warps": 4,
        "num_stages": _stages(gpu, (tokens + columns) * depth * dtype.itemsize, 3, reserved=8192),
    }


def norm(value_dim: int) -> Tuning:
    block_v = next_power_of_2(value_dim)
    return {"BLOCK_T": max(1, 4096 // block_v), "BLOCK_V": block_v}


def step(gpu: Gpu, key_dim: int, value_dim: int) -> Tuning:
    """Decode: 24.7 µs at batch 32 and 212 at batch 256, which is the memory's bandwidth."""
    whole_k, whole_v = next_power_of_2(key_dim), next_power_of_2(value_dim)
    rows = max(16, next_power_of_2(6144 // key_dim + 1) // 2)  # up to 48 values a thread
    return {
        "BLOCK_K": max(min(32, whole_k), whole_k // 4),
        "BLOCK_V": min(rows, 64, whole_v),
        "WHOLE_V": whole_v,
        "num_warps": 4,
        "num_stages": 1,
        **(_THREE_PROGRAMS if gpu.arch else {}),
    }


def lone_projection(dtype: torch.dtype, inputs: int) -> Tuning:
    """A 2B layer takes 52 µs for one token, and 56 without overlap; its bytes take 43.

    Halving or doubling the rows or the warps moves that by 2% at most.
    """
    warp_loads = cdiv(inputs * dtype.itemsize, 512)  # of 16 bytes a thread, in one row
    warps = 2 if warp_loads <= 8 else max(4, next_power_of_2(cdiv(warp_loads, 9)))
    rows = 4 if warp_loads <= 4 * warps else 2
    return {"ROWS": rows, "BLOCK": warps * 512 // dtype.itemsize, "num_warps": warps}


def channel_fits_registers(generator: torch.Tensor, taps: int) -> bool:
    """Whether a half-warp can load one channel's rows of the generator in 16 turns."""
    return taps * cdiv(generator.shape[1] * generator.itemsize, 256) <= 16


def lone_step(gpu: Gpu, dtype: torch.dtype, key_dim: int) -> Tuning:
    """Batch 1: 12.7 µs, and 13.8 with 8 rows on 4 warps."""
    rows, block = 2 if gpu.arch else _INTERPRETED_ROWS, 256 // dtype.itemsize
    return {"WHOLE_K": next_power_of_2(key_dim), "ROWS": rows, "BLOCK": block, "num_warps": 1}


class Chunking(NamedTuple):
    """What the kernels that prepare and scan chunks must agree on."""

    tokens: int
    block_k: int
    key_tiles: int
    dtype: torch.dtype  # of the scratch between them
    scratch_width: int  # values kept for each token and head
    decays: int = 1  # kept for each chunk and head
    aligned_values: bool = False  # whether the scan copies v 16 bytes at a time

    @property
    def constants(self) -> Tuning:
        return {"BLOCK_K": self.block_k, "KEY_TILES": self.key_tiles, "CHUNK": self.tokens}


def hopper_chunks(key_dim: int) -> Chunking:
    """A second key tile is half as wide. A scratch row is padded to whole cache lines."""
    block_k, tiles = (64, 2) if 64 < key_dim <= 96 else (next_power_of_2(key_dim), 1)
    width = round_up(64 + 3 * (tiles + 1) * block_k // 2, 64)
    return Chunking(64, block_k, tiles, torch.bfloat16, width, decays=64, aligned_values=True)


def hopper_scan(gpu: Gpu, chunking: Chunking) -> Tuning:
    """A stage holds a chunk's scratch and values."""
    rows = 64
    stage_bytes = chunking.tokens * (chunking.scratch_width + rows) * chunking.dtype.itemsize
    return {"BLOCK_V": rows, "STAGES": _stages(gpu, stage_bytes, 4, reserved=2048), "num_warps": 4}


def _scan_buffers(gpu: Gpu, chunking: Chunking) -> int:
    """How many chunks fit in shared memory, beside the state that the warps exchange there."""
    exchanged = max(_MIN_TILE, chunking.tokens // 2) * chunking.block_k * chunking.key_tiles
    room = gpu.shared_memory // chunking.dtype.itemsize - exchanged
    return room // (chunking.tokens * chunking.scratch_width)


def is_crowded(gpu: Gpu, dtype: torch.dtype, key_dim: int, state_rows: int) -> bool:
    """Whether the scan's narrow programs would take several waves, and wide ones fit the registers.

    Narrow ones finish one prompt sooner, but each reads all of its head's scratch.
    """
    return state_rows > 32 * gpu.multiprocessors and key_dim <= 128 and dtype != torch.float32


def chunks(gpu: Gpu, dtype: torch.dtype, key_dim: int, crowded: bool) -> Chunking:
    """Chunks of 64 halve the serial steps, and those of 32 take less arithmetic and shared memory.

    With 64, sm90 would use wgmma, which ptxas miscompiles when Triton reuses one address for tiles
    of two swizzle widths. float16 lacks the state's range, so its scratch is float32.
    """
    scratch = dtype if dtype == torch.bfloat16 else torch.float32
    block_k = max(_tile(key_dim, 32), next_power_of_2(key_dim) // 4)
    tiles = cdiv(key_dim, block_k)
    longest = 64 if dtype == torch.bfloat16 and gpu.arch != 90 and not crowded else 32
    tokens = _tile(16384 // next_power_of_2(key_dim * scratch.itemsize), longest)
    while True:
        chunking = Chunking(tokens, block_k, tiles, scratch, 3 * tiles * block_k + tokens)
        if _scan_buffers(gpu, chunking) >= tokens // 32:
            return chunking
        tokens //= 2


def prepare(chunking: Chunking) -> Tuning:
    is_small = chunking.tokens * chunking.scratch_width <= 16384
    return {"num_warps": 2 if is_small and chunking.dtype == torch.bfloat16 else 4}


def scan(gpu: Gpu, chunking: Chunking, crowded: bool) -> Tuning:
    """As sm80 code under Triton 3.8: 533 µs for 1 × 16384 tokens, and 289 for 8 × 2048."""
    if not gpu.arch:
        rows, warps, buffers = _INTERPRETED_ROWS, 4, 1
    elif crowded:  # each warp keeps 16 rows to itself; on sm90, 64 would use wgmma: see `chunks`
        rows, warps, buffers = (32, 2, 2) if gpu.arch == 90 else (64, 4, 2)
    else:  # with fewer rows than tokens, Triton divides the tokens among the warps
        rows, warps, buffers = max(_MIN_TILE, chunking.tokens // 2), 4, 3
    stages = 1 + min(buffers, _scan_buffers(gpu, chunking))
    return {"BLOCK_V": rows, "num_warps": warps, "num_stages": stages}


def least_swiglu_tokens(gpu: Gpu, inner: int) -> int:
    """Four waves of 128 × 128 tiles. With fewer, the last one idles more than fusing saves.

    At 8192 tokens it takes 563 µs, where cuBLAS takes 585 for the projections alone.
    """
    return cdiv(4 * gpu.multiprocessors, cdiv(inner, 128)) * 128
