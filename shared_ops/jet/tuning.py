"""Tile sizes for the Jet kernels, from the GPU and the layer's shape but never the token count.

They were measured on an H100 with the rows of `benchmarks/jet_kernels.py`.
"""

from typing import Any

import torch

from shared_ops.runtime.devices import Gpu

Tuning = dict[str, Any]

HOPPER_PREPARE: Tuning = {"num_warps": 4, "maxnreg": 168}
HOPPER_TAPS: Tuning = {"BLOCK_T": 32, "BLOCK_N": 128, "num_warps": 8}
HOPPER_SCAN: Tuning = {"BLOCK_V": 64, "num_warps": 4}
_MIN_TILE = 16  # of a tensor-core product


def power_of_two(size: int) -> int:
    """The smallest that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def _tile(size: int, most: int) -> int:
    return max(_MIN_TILE, min(most, power_of_two(size)))


def _stages(gpu: Gpu, stage_bytes: int, most: int, reserved: int = 0) -> int:
    return max(1, min(most, (gpu.shared_memory - reserved) // stage_bytes))


def convolve(gpu: Gpu, dtype: torch.dtype, features: int, taps: int) -> Tuning:
    wide = dtype == torch.float32
    tokens, columns, depth, warps = (32, 128, 32, 4) if wide else (128, 256, 64, 8)
    channels = max(_MIN_TILE, columns // power_of_two(taps))
    bytes_per_depth = (tokens + channels * taps) * dtype.itemsize
    deepest = power_of_two(gpu.shared_memory // (4 * bytes_per_depth))  # leaves two stages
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


def hopper_convolution_grid(gpu: Gpu, tokens: int, channels: int) -> tuple[tuple[int, ...], int]:
    """The grid, and each program's share of the blocks of channels."""
    tiles, blocks = -(-tokens // 128), channels // 32

    def duration(share: int) -> int:
        waves = -(-tiles * -(-blocks // share) // gpu.multiprocessors)
        return waves * (share + 3)  # a program's start costs as much as three blocks

    share = min({-(-blocks // parts) for parts in (1, 2, 3, 4, 6, 8, 12, 24, 96)}, key=duration)
    return (tiles, -(-blocks // share)), share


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


def _three_to_a_multiprocessor(gpu: Gpu) -> Tuning:
    """The register cap under which three programs of four warps are resident together."""
    return {"maxnreg": 168} if gpu.arch else {}


def step(gpu: Gpu, key_dim: int, value_dim: int) -> Tuning:
    block_k = max(min(32, power_of_two(key_dim)), power_of_two(key_dim) // 4)
    rows = max(16, power_of_two(6144 // key_dim + 1) // 2)  # up to 48 values a thread
    return {
        "BLOCK_K": block_k,
        "BLOCK_V": min(rows, 64, power_of_two(value_dim)),
        "WHOLE_V": power_of_two(value_dim),
        "num_warps": 4,
        "num_stages": 1,
        **_three_to_a_multiprocessor(gpu),
    }


def chunks(gpu: Gpu, dtype: torch.dtype, key_dim: int, hopper: bool) -> Tuning:
    """What `prepare_chunks` and `scan_chunks` must agree on."""
    block_k = max(_MIN_TILE, power_of_two(key_dim))
    split = block_k >= 4 * _MIN_TILE and key_dim <= block_k * 3 // 4
    if gpu.arch == 90 and not hopper and dtype != torch.float32:
        # ptxas miscompiles wgmma when Triton reuses one address for tiles of two swizzle widths.
        block_k, split = max(block_k, 64), False
    longest = 32 if dtype == torch.float32 else 64
    return {
        "BLOCK_K": block_k // 2 if split else block_k,
        "KEY_TILES": 2 if split else 1,
        "CHUNK": _tile(16384 // (block_k * dtype.itemsize), longest),
    }


def scratch_width(chunking: Tuning) -> int:
    """Values kept for each token and head between the two chunk kernels."""
    return (chunking["KEY_TILES"] + 1) * chunking["BLOCK_K"] + 2 * chunking["CHUNK"]


def scan(gpu: Gpu, dtype: torch.dtype, chunking: Tuning, value_dim: int) -> Tuning:
    padded_keys = chunking["BLOCK_K"] * chunking["KEY_TILES"]
    block_v = _tile(value_dim, _tile(16384 // (padded_keys * dtype.itemsize), 64))
    stage = chunking["CHUNK"] * (scratch_width(chunking) + block_v) * dtype.itemsize
    return {
        "BLOCK_V": block_v,
        "num_warps": 4,
        "num_stages": _stages(gpu, stage, 4, reserved=stage // 2),
    }
