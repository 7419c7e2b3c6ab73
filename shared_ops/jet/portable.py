"""The host side of the Jet operators' `triton` backend: which kernels run, on what grid.

The `hopper` backend runs the same steps with another `Kernels`.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shared_ops.jet import tuning
from shared_ops.jet.call import (
    ConvCall,
    CoreCall,
    DeltaRuleCall,
    Plan,
    Pool,
    ProjectionCall,
    projection_layout,
)
from shared_ops.jet.kernels.chunked import prepare_chunks, scan_chunks
from shared_ops.jet.kernels.conv import activate, advance_windows, convolve
from shared_ops.jet.kernels.decode import fused_step, generate_taps
from shared_ops.jet.kernels.lone_token import project_rows, step_rows
from shared_ops.jet.kernels.norm import normalize
from shared_ops.jet.kernels.step import delta_step
from shared_ops.runtime.arithmetic import cdiv, next_power_of_2
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import Gpu, gpu_of
from shared_ops.runtime.launch import Launcher

# Decoding holds its tokens' taps. Engines pad such a batch by a few rows; more would be a prompt.
_SPARE_DECODE_ROWS = 256
_compiled_layers: set[tuple[Any, ...]] = set()


class ChunkKernels(NamedTuple):
    prepare: Launcher
    scan: Launcher
    chunking: tuning.Chunking
    value_blocks: int


class DecodeKernels(NamedTuple):
    generate: Launcher
    step: Launcher
    tap_blocks: int
    block_tokens: int | None  # in a program of `generate`; None for all


class Kernels(NamedTuple):
    """Where the backends differ."""

    convolve: Callable[[ConvCall, Tensor, Plan], None]
    for_chunks: Callable[[Gpu, torch.dtype, Pool, bool], ChunkKernels]
    for_decode: Callable[[Gpu, torch.dtype, Pool, Pool, int], DecodeKernels]
    overlap: Any = None  # see kernels/lone_token.py

    def overlapping(self, kernel: Any, constants: tuning.Tuning) -> Launcher:
        return Launcher(kernel, **constants, OVERLAP=self.overlap, launch_pdl=bool(self.overlap))


def _compile_once(
    kernels: Kernels, plan: Plan, tensors: tuple[Tensor, ...], *paths: Callable[[Plan], None]
) -> None:
    """At a layer's first call, compile the paths that other batches take, so that none waits."""
    layouts = [(x.dtype, x.stride(0), x.shape[1:]) for x in (*tensors, *plan.arguments[:2])]
    if (layer := (kernels, tensors[0].device, *layouts)) not in _compiled_layers:
        for path in paths:
            path(plan._replace(tokens=1, sequences=1, decodes=0, compile_only=True))
        _compiled_layers.add(layer)


@cache
def _window_kernel(windows: Pool) -> Launcher:
    constants = windows.as_windows() | {"CHANNELS": windows.shape[0]}
    return Launcher(advance_windows, **constants, BLOCK_C=tuning.WINDOW_CHANNELS)


@cache
def _conv_kernels(
    gpu: Gpu, dtype: torch.dtype, channels: int, features: int, taps: int
) -> tuple[Launcher, Launcher, tuning.Tuning]:
    tiles = tuning.convolve(gpu, dtype, features, taps)
    return (
        Launcher(activate, R=features, BLOCK_R=next_power_of_2(features), num_warps=2),
        Launcher(convolve, CHANNELS=channels, R=features, W=taps, **tiles),
        tiles,
    )


def launch_convolve(call: ConvCall, history: Tensor, plan: Plan) -> None:
    x, features, weight, bias, windows, _, out = call
    (slots, channels, kept), depth = windows.shape, weight.shape[1]
    silu, launch, tiles = _conv_kernels(gpu_of(x.device), x.dtype, channels, depth, kept + 1)
    hidden = features.new_empty(plan.tokens, depth)
    silu(plan.grid(plan.tokens), features, hidden, features.stride(0))
    launch(
        plan.grid(cdiv(plan.tokens, tiles["BLOCK_T"]) * cdiv(channels, tiles["BLOCK_C"])),
        x, hidden, weight, bias, history, out, *plan.arguments, slots,
        x.stride(0), hidden.stride(0), out.stride(0), weight.stride(0),
    )  # fmt: skip


def _conv(kernels: Kernels, call: ConvCall, plan: Plan) -> None:
    x, features, weight = map(dense_rows, call[:3])
    slots, channels, kept = call.windows.shape
    history = x.new_empty(plan.sequences * kept * channels)
    _window_kernel(Pool.of(call.windows))(
        plan.grid(plan.sequences, cdiv(channels, tuning.WINDOW_CHANNELS)),
        x, call.windows, history, *plan.arguments, slots, x.stride(0), call.windows.stride(0),
    )  # fmt: skip
    dense = ConvCall(x, features, weight, call.bias.contiguous(), *call[4:])
    kernels.convolve(dense, history, plan)


def run_dynamic_conv(kernels: Kernels, call: ConvCall) -> None:
    if tokens := call.x.shape[0]:
        _conv(kernels, call, Plan.of(call.batch, tokens))


@cache
def chunk_kernels(gpu: Gpu, dtype: torch.dtype, state: Pool, crowded: bool) -> ChunkKernels:
    heads, value_dim, key_dim = state.shape
    chunking = tuning.chunks(gpu, dtype, key_dim, crowded)
    prepare, tiles = tuning.prepare(chunking), tuning.scan(gpu, chunking, crowded)
    return ChunkKernels(
        Launcher(prepare_chunks, HEADS=heads, K=key_dim, **chunking.constants, **prepare),
        Launcher(scan_chunks, **state.as_states(), **chunking.constants, **tiles),
        chunking,
        cdiv(value_dim, tiles["BLOCK_V"]),
    )


@cache
def _step_kernel(gpu: Gpu, state: Pool) -> Launcher:
    _, value_dim, key_dim = state.shape
    return Launcher(delta_step, **state.as_states(), **tuning.step(gpu, key_dim, value_dim))


def _delta_rule(
    kernels: Kernels, call: DeltaRuleCall, gating: tuple[Tensor | None, Tensor | None], plan: Plan
) -> None:
    """With A_log and dt_bias as `gating`, q, k, g and beta are a layer's raw projections."""
    q, k, v, g, beta = map(dense_rows, call[:5])
    state, out, gpu, pool = call.state, call.out, gpu_of(q.device), Pool.of(call.state)
    slots, heads, value_dim, key_dim = state.shape
    qk_strides, gate_strides = (*q.stride()[:2], *k.stride()[:2]), (g.stride(0), beta.stride(0))
    _step_kernel(gpu, pool)(
        plan.grid((plan.sequences + 1) * heads),
        q, k, v, g, beta, *gating, state, out, *plan.arguments, slots, plan.decodes,
        *qk_strides, *v.stride()[:2], *gate_strides, out.stride(0), state.stride(0),
    )  # fmt: skip
    if not (prefills := plan.sequences - plan.decodes):
        return
    # A real batch takes one tuning. Compiling takes those of the smallest and the largest.
    rows = [0, sys.maxsize] if plan.compile_only else [prefills * heads * value_dim]
    for crowded in {tuning.is_crowded(gpu, q.dtype, key_dim, count) for count in rows}:
        prepare, scan, chunking, value_blocks = kernels.for_chunks(gpu, q.dtype, pool, crowded)
        if chunking.aligned_values and (v.data_ptr() | v.stride(0) | v.stride(1)) % 16:
            v = v.clone(memory_format=torch.contiguous_format)
        chunks = plan.tokens // chunking.tokens + prefills
        scratch = q.new_empty(plan.tokens * heads * chunking.scratch_width, dtype=chunking.dtype)
        decays = q.new_empty(chunks * heads * chunking.decays, dtype=torch.float32)
        prepare(
            plan.grid(chunks * heads),
            q, k, g, beta, *gating, scratch, decays, *plan.arguments, plan.decodes,
            *qk_strides, *gate_strides,
        )  # fmt: skip
        scan(
            plan.grid(prefills * heads * value_blocks),
            v, scratch, decays, state, out, *plan.arguments, slots, plan.decodes,
            *v.stride()[:2], out.stride(0), state.stride(0),
        )  # fmt: skip


def run_gated_delta_rule(kernels: Kernels, call: DeltaRuleCall) -> None:
    if tokens := call.q.shape[0]:
        plan, path = Plan.of(call.batch, tokens), partial(_delta_rule, kernels, call, (None, None))
        _compile_once(kernels, plan, call[:6], path)
        path(plan)


@cache
def _norm_kernel(value_dim: int) -> tuple[Launcher, int]:
    tiles = tuning.norm(value_dim)
    return Launcher(normalize, V=value_dim, **tiles, OVERLAP=None), tiles["BLOCK_T"]


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor, compile_only: bool = False
) -> None:
    x, gate = dense_rows(x), dense_rows(gate)
    tokens, heads, value_dim = x.shape
    launch, block = _norm_kernel(value_dim)
    launch(
        (0 if compile_only else cdiv(tokens, block), heads),
        x, gate, weight.contiguous(), out, eps, tokens,
        *x.stride()[:2], *gate.stride()[:2], out.stride(0),
    )  # fmt: skip


def decode_constants(
    gpu: Gpu, windows: Pool, state: Pool, features: int
) -> tuple[tuning.Tuning, tuning.Tuning]:
    """What a layer's shape fixes in the kernel that generates the taps, and in `fused_step`."""
    (heads, value_dim, key_dim), (channels, kept) = state.shape, windows.shape
    step = projection_layout(heads, key_dim, value_dim, features).as_columns()
    generate = {"FEATURES_COLUMN": step.pop("FEATURES_COLUMN"), "CHANNELS": channels, "R": features}
    step |= windows.as_windows() | state.as_states() | tuning.step(gpu, key_dim, value_dim)
    return generate | {"W": kept + 1}, step


@cache
def decode_kernels(
    gpu: Gpu, dtype: torch.dtype, windows: Pool, state: Pool, features: int
) -> DecodeKernels:
    generate, step = decode_constants(gpu, windows, state, features)
    tiles = tuning.generate_taps(gpu, dtype, features)
    return DecodeKernels(
        Launcher(generate_taps, **generate, **tiles),
        Launcher(fused_step, **step, WAIT_FOR_TAPS=None),
        cdiv(generate["CHANNELS"] * generate["W"], tiles["BLOCK_N"]),
        tiles["BLOCK_T"],
    )


def _decode(kernels: Kernels, call: CoreCall, plan: Plan) -> None:
    projected, _, weights, windows, state, _, out = call
    bias, a_log, dt_bias, scale = [x.contiguous() for x in weights[1:5]]
    generator, tokens, stride = dense_rows(weights.taps_weight), plan.tokens, projected.stride(0)
    gpu, pools = gpu_of(projected.device), (Pool.of(windows), Pool.of(state))
    generate, step, blocks, block = kernels.for_decode(gpu, out.dtype, *pools, generator.shape[1])
    taps = projected.new_empty(tokens * generator.shape[0])
    generate(
        plan.grid(blocks, cdiv(tokens, block or tokens)),
        projected, generator, bias, taps, tokens, stride, generator.stride(0),
    )  # fmt: skip
    step(
        plan.grid((plan.sequences + 1) * state.shape[1]),
        projected, taps, a_log, dt_bias, scale, windows, state, out, *plan.arguments,
        state.shape[0], weights.norm_eps, stride, out.stride(0), windows.stride(0), state.stride(0),
    )  # fmt: skip


@cache
def _lone_kernels(
    kernels: Kernels, gpu: Gpu, dtype: torch.dtype, windows: Pool, state: Pool, features: int
) -> tuple[Launcher, Launcher, int]:
    heads, value_dim, key_dim = state.shape
    layer = projection_layout(heads, key_dim, value_dim, features).as_columns()
    layer |= windows.as_windows() | state.as_states() | {"R": features}
    del layer["HEADS"], layer["GATE_COLUMN"]
    tiles = tuning.lone_step(gpu, dtype, key_dim)
    norm = tuning.norm(value_dim) | {"V": value_dim, "BLOCK_T": 1, "num_warps": 1}
    step = kernels.overlapping(step_rows, layer | tiles)
    return step, kernels.overlapping(normalize, norm), cdiv(value_dim, tiles["ROWS"])


def _decode_alone(kernels: Kernels, call: CoreCall, plan: Plan) -> None:
    projected, layout, weights, windows, state, _, out = call
    if not tuning.channel_fits_registers(weights.taps_weight, windows.shape[2] + 1):
        _decode(kernels, call, plan)
        return
    bias, a_log, dt_bias, scale = [x.contiguous() for x in weights[1:5]]
    generator, (slots, heads, value_dim, _) = dense_rows(weights.taps_weight), state.shape
    gpu, pools = gpu_of(projected.device), (Pool.of(windows), Pool.of(state))
    step, norm, blocks = _lone_kernels(kernels, gpu, out.dtype, *pools, generator.shape[1])
    mixed = out.new_empty(heads * value_dim, dtype=torch.float32)
    step(
        plan.grid(blocks, heads),
        projected, generator, bias, a_log, dt_bias, windows, state, mixed, *plan.arguments[:3],
        slots, generator.stride(0), windows.stride(0), state.stride(0),
    )  # fmt: skip
    gate, strides = projected[:, layout.gate], (0, value_dim)
    norm(plan.grid(1, heads), mixed, gate, scale, out, weights.norm_eps, 1, *strides, *strides, 0)


def _prefill(kernels: Kernels, call: CoreCall, plan: Plan) -> None:
    projected, layout, weights, windows, state, batch, out = call
    q, k, x, gate, features, decay, beta = layout.split(projected)
    _conv(kernels, ConvCall(x, features, *weights[:2], windows, batch, out), plan)
    # From here on, each kernel rewrites `out` in place.
    q, k, v, gate = (x.unflatten(1, (state.shape[1], -1)) for x in (q, k, out, gate))
    gating = weights.a_log.contiguous(), weights.dt_bias.contiguous()
    _delta_rule(kernels, DeltaRuleCall(q, k, v, decay, beta, state, batch, v), gating, plan)
    gated_rms_norm(v, gate, weights.norm_weight, weights.norm_eps, v, plan.compile_only)


def run_jet_core(kernels: Kernels, call: CoreCall) -> None:
    if not (tokens := call.projected.shape[0]):
        return
    call, plan = CoreCall(dense_rows(call.projected), *call[1:]), Plan.of(call.batch, tokens)
    alone, decode, prefill = (partial(x, kernels, call) for x in (_decode_alone, _decode, _prefill))
    tensors = call.projected, call.weights.taps_weight, call.windows, call.state
    _compile_once(kernels, plan, tensors, alone, decode, prefill)
    if tokens == plan.sequences == 1:
        alone(plan)
    elif plan.decodes == plan.sequences and tokens <= plan.sequences + _SPARE_DECODE_ROWS:
        decode(plan)
    else:
        prefill(plan)


@cache
def _projection_kernel(
    kernels: Kernels, dtype: torch.dtype, inputs: int, outputs: int, gated: bool
) -> tuple[Launcher, int]:
    tiles = tuning.lone_projection(dtype, inputs)
    sizes = {"INPUTS": inputs, "OUTPUTS": outputs, "GATED": gated}
    return kernels.overlapping(project_rows, sizes | tiles), tiles["ROWS"]


def run_project_token(kernels: Kernels, call: ProjectionCall) -> None:
    x, weight, norm_weight, eps, addend, gated, out = call
    launch, rows = _projection_kernel(kernels, x.dtype, x.shape[1], out.shape[1], gated)
    x, addend = dense_rows(x), None if addend is None else dense_rows(addend)
    launch((cdiv(len(weight), rows),), x, weight, norm_weight, addend, out, eps, weight.stride(0))


_KERNELS = Kernels(launch_convolve, chunk_kernels, decode_kernels)
dynamic_conv = partial(run_dynamic_conv, _KERNELS)
gated_delta_rule = partial(run_gated_delta_rule, _KERNELS)
jet_core = partial(run_jet_core, _KERNELS)
project_token = partial(run_project_token, _KERNELS)
