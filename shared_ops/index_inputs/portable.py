"""The `triton` backend for the indexer's inputs."""

from functools import cache
from typing import Any

import torch

from shared_ops.index_inputs import tuning
from shared_ops.index_inputs.call import Steps
from shared_ops.index_inputs.kernels.prepare import Tables, prepare_index_inputs_kernel
from shared_ops.index_inputs.kernels.quantize import quantize_kernel, write_index_cache_kernel
from shared_ops.runtime.arithmetic import cdiv
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import Gpu, gpu_of
from shared_ops.runtime.launch import Launcher


def quantize_e4m3(
    x: torch.Tensor, weights: torch.Tensor | None, values: torch.Tensor, scales: torch.Tensor
) -> None:
    tokens, heads, dim = x.shape
    x, weights = dense_rows(x), None if weights is None else dense_rows(weights)
    launch, block_rows = _launcher(quantize_kernel, gpu_of(x.device), dim)
    launch(
        (cdiv(tokens * heads, block_rows),),
        *(x, weights, values.view(torch.uint8), scales, tokens * heads, heads),
        *(x.stride(0), x.stride(1), 0 if weights is None else weights.stride(0)),
    )


def write_index_cache(k: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
    (tokens, dim), (pages, page_size, _) = k.shape, cache.shape
    k = dense_rows(k)
    launch, block_rows = _launcher(write_index_cache_kernel, gpu_of(k.device), dim, PAGE=page_size)
    launch(
        (cdiv(tokens, block_rows),),
        *(k, cache, dense_rows(slots), tokens, pages, k.stride(0), cache.stride(0)),
    )


def prepare_index_inputs(
    q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, positions: torch.Tensor, steps: Steps,
    values: torch.Tensor, scales: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor,
) -> None:  # fmt: skip
    (tokens, heads, dim), (length, pairs) = q.shape, steps.cos.shape
    launch, block_rows = _launcher(
        prepare_index_inputs_kernel, gpu_of(q.device), dim, PAIRS=pairs, PAGE=cache.shape[1],
        INTERLEAVED=steps.interleaved, ROTATIONS=(dim.bit_length() - 1) * steps.hadamard,
    )  # fmt: skip
    q, k, weights, positions, cos, sin, norm_weight, norm_bias = map(
        dense_rows, (q, k, weights, positions, *steps[:4])
    )
    launch(
        (cdiv(tokens * heads, block_rows) + cdiv(tokens, block_rows),),
        q, k, weights, Tables(positions, cos, cos.stride(0), sin, sin.stride(0), length),
        norm_weight, norm_bias, steps.norm_eps, values.view(torch.uint8), scales,
        cache, dense_rows(slots), len(cache), cache.stride(0),
        tokens, heads, q.stride(0), q.stride(1), k.stride(0), weights.stride(0),
    )  # fmt: skip


@cache
def _launcher(kernel: Any, gpu: Gpu, dim: int, **constants: int) -> tuple[Launcher, int]:
    """With the rows that each program takes."""
    tile = tuning.tile(dim)
    return Launcher(kernel, NATIVE=gpu.converts_e4m3, **tile, **constants), tile["BLOCK_ROWS"]
