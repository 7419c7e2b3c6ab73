"""The host side of the Jet operators' `hopper` backend. Importing this module imports Gluon.

A step whose Gluon kernel does not suit the layer runs its portable kernel.
"""

from functools import cache, partial

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from shared_ops.jet import portable, tuning
from shared_ops.jet.backends import has_aligned_rows
from shared_ops.jet.call import ConvCall, Plan, Pool
from shared_ops.jet.kernels import hopper_swiglu as swiglu
from shared_ops.jet.kernels.decode import fused_step
from shared_ops.jet.kernels.hopper_common import overlap
from shared_ops.jet.kernels.hopper_conv import hopper_convolve
from shared_ops.jet.kernels.hopper_prepare import hopper_prepare_chunks
from shared_ops.jet.kernels.hopper_scan import hopper_scan_chunks
from shared_ops.jet.kernels.hopper_taps import hopper_generate_taps
from shared_ops.jet.portable import ChunkKernels, DecodeKernels
from shared_ops.runtime.arithmetic import cdiv
from shared_ops.runtime.devices import Gpu, gpu_of
from shared_ops.runtime.gluon_helpers import wait_for_previous_kernel
from shared_ops.runtime.launch import Launcher


@cache
def _conv_kernel(channels: int, features: int) -> Launcher:
    return Launcher(hopper_convolve, CHANNELS=channels, R=features, num_warps=8)


def _launch_convolve(call: ConvCall, history: Tensor, plan: Plan) -> None:
    x, features, weight, bias, windows, _, out = call
    (slots, channels, kept), depth = windows.shape, weight.shape[1]
    streams = weight.is_contiguous() and weight.data_ptr() % 16 == 0
    if not streams or not tuning.features_fit_registers(channels, depth, kept + 1):
        portable.launch_convolve(call, history, plan)
        return
    grid, blocks_each = tuning.hopper_convolution_grid(gpu_of(x.device), plan.tokens, channels)
    _conv_kernel(channels, depth)(
        plan.grid(*grid),
        x, features, weight, bias, history, out, *plan.arguments, slots,
        x.stride(0), features.stride(0), out.stride(0), blocks_each,
    )  # fmt: skip


@cache
def _chunk_kernels(gpu: Gpu, dtype: torch.dtype, state: Pool, crowded: bool) -> ChunkKernels:
    if dtype != torch.bfloat16:  # they round the state to the inputs' dtype, so need its range
        return portable.chunk_kernels(gpu, dtype, state, crowded)
    heads, value_dim, key_dim = state.shape
    chunking = tuning.hopper_chunks(key_dim)
    tiles = tuning.hopper_scan(gpu, chunking)
    constants = chunking.constants | {"WIDTH": chunking.scratch_width}
    return ChunkKernels(
        Launcher(
            hopper_prepare_chunks, HEADS=heads, K=key_dim, **constants, **tuning.HOPPER_PREPARE
        ),
        Launcher(hopper_scan_chunks, **state.as_states(), **constants, **tiles),
        chunking,
        cdiv(value_dim, tiles["BLOCK_V"]),
    )


@cache
def _decode_kernels(
    gpu: Gpu, dtype: torch.dtype, windows: Pool, state: Pool, features: int
) -> DecodeKernels:
    if not tuning.taps_fit_registers(windows.shape[0], features):
        return portable.decode_kernels(gpu, dtype, windows, state, features)
    generate, step = portable.decode_constants(gpu, windows, state, features)
    return DecodeKernels(
        Launcher(hopper_generate_taps, **generate, **tuning.HOPPER_TAPS),
        Launcher(fused_step, **step, WAIT_FOR_TAPS=wait_for_previous_kernel, launch_pdl=True),
        cdiv(generate["CHANNELS"] * generate["W"], tuning.HOPPER_TAPS["BLOCK_N"]),
        None,
    )


_KERNELS = portable.Kernels(_launch_convolve, _chunk_kernels, _decode_kernels, overlap)
dynamic_conv = partial(portable.run_dynamic_conv, _KERNELS)
gated_delta_rule = partial(portable.run_gated_delta_rule, _KERNELS)
jet_core = partial(portable.run_jet_core, _KERNELS)
project_token = partial(portable.run_project_token, _KERNELS)


@cache
def _swiglu_kernel(inner: int, hidden: int) -> Launcher:
    return Launcher(swiglu.hopper_swiglu, INNER=inner, HIDDEN=hidden, num_warps=4)


def _launch_swiglu(programs: int, x: Tensor, weight: Tensor, out: Tensor) -> None:
    tokens, columns, depth = swiglu.TOKENS.value, swiglu.COLUMNS.value, swiglu.DEPTH.value
    tiles = (x, [tokens, depth]), (weight, [columns, depth]), (out, [tokens, columns])
    descriptors = [TensorDescriptor.from_tensor(*tile, swiglu.TILE_LAYOUT) for tile in tiles]
    token_tiles = cdiv(x.shape[0], swiglu.CONSUMERS.value * tokens)
    _swiglu_kernel(out.shape[1], x.shape[1])((programs,), *descriptors, token_tiles)


def fused_swiglu(x: Tensor, weight: Tensor, out: Tensor) -> None:
    if x.shape[0]:
        if not has_aligned_rows(x):
            x = x.clone(memory_format=torch.contiguous_format)
        _launch_swiglu(gpu_of(x.device).multiprocessors, x, weight, out)


def compile_swiglu(weight: Tensor) -> None:
    x, out = weight.new_empty(1, weight.shape[1]), weight.new_empty(1, len(weight) // 2)
    with torch.cuda.device_of(weight):
        _launch_swiglu(0, x, weight, out)
