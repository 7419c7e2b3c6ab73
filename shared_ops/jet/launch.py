"""The Jet operators' `triton` and `hopper` backends: which kernels run, on what grid."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch

from shared_ops.jet import tuning
from shared_ops.jet.batch import SequenceBatch
from shared_ops.jet.core import JetWeights
from shared_ops.jet.kernels.chunked import prepare_chunks, scan_chunks
from shared_ops.jet.kernels.conv import activate, advance_windows, convolve
from shared_ops.jet.kernels.decode import fused_step, generate_taps
from shared_ops.jet.kernels.norm import normalize
from shared_ops.jet.kernels.step import delta_step
from shared_ops.jet.layout import ProjectionLayout, projection_layout
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.launch import Launcher

_WINDOW_CHANNELS = 256
_NORM_TILE = 4096
# Decoding holds its tokens' taps. Engines pad such a batch by a few rows; more would be a prompt.
_SPARE_DECODE_ROWS = 256


class _Batch(NamedTuple):
    arguments: tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, int]  # as every kernel's
    tokens: int
    sequences: int
    decodes: int  # leading sequences that are stepped, whatever their length

    @property
    def decoding(self) -> bool:
        return self.decodes == self.sequences


class _Pool(NamedTuple):
    """A state pool's shape and strides within one slot."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _pool(state: torch.Tensor) -> _Pool:
    return _Pool(state.shape[1:], state.stride()[1:])


def _batch(batch: SequenceBatch, tokens: int) -> _Batch:
    cu_seqlens, state_slots, has_state, decodes = batch
    sequences = state_slots.shape[0]
    tensors = cu_seqlens.contiguous(), state_slots.contiguous(), has_state.contiguous()
    decodes = sequences if tokens <= sequences else min(decodes, sequences)
    return _Batch((*tensors, tokens, sequences), tokens, sequences, decodes)


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _window_constants(windows: _Pool) -> tuning.Tuning:
    taps = windows.shape[1] + 1
    return {
        "CHANNEL_STRIDE": windows.strides[0],
        "AGE_STRIDE": windows.strides[1],
        "W": taps,
    }


def _state_constants(state: _Pool) -> tuning.Tuning:
    names = ("HEADS", "V", "K", "HEAD_STRIDE", "ROW_STRIDE")
    return dict(zip(names, (*state.shape, *state.strides[:2]), strict=True))


@cache
def _window_mover(windows: _Pool) -> Launcher:
    constants = _window_constants(windows) | {"CHANNELS": windows.shape[0]}
    return Launcher(advance_windows, **constants, BLOCK_C=_WINDOW_CHANNELS)


@cache
def _convolver(
    device: torch.device, dtype: torch.dtype, channels: int, features: int, taps: int
) -> tuple[Launcher, Launcher, int, int]:
    tiles = tuning.convolve(gpu_of(device), dtype, features, taps)
    return (
        Launcher(activate, R=features, BLOCK_R=tuning.power_of_two(features), num_warps=2),
        Launcher(convolve, CHANNELS=channels, R=features, W=taps, **tiles),
        tiles["BLOCK_T"],
        _blocks(channels, tiles["BLOCK_C"]),
    )


@cache
def _hopper_convolver(channels: int, features: int) -> Launcher:
    from shared_ops.jet.kernels.hopper_conv import hopper_convolve

    return Launcher(hopper_convolve, CHANNELS=channels, R=features, num_warps=8)


def dynamic_conv(
    x: torch.Tensor,
    features: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    state: torch.Tensor,
    batch: SequenceBatch,
    out: torch.Tensor,
    hopper: bool = False,
) -> None:
    x, features, weight = map(dense_rows, (x, features, weight))
    plan, (slots, channels, kept), depth = _batch(batch, x.shape[0]), state.shape, weight.shape[1]
    history = x.new_empty(plan.sequences * kept * channels)
    _window_mover(_pool(state))(
        (plan.sequences, _blocks(channels, _WINDOW_CHANNELS)),
        x, state, history, *plan.arguments, slots, x.stride(0), state.stride(0),
    )  # fmt: skip
    streams = weight.is_contiguous() and weight.data_ptr() % 16 == 0
    if hopper and streams and tuning.features_fit_registers(channels, depth, kept + 1):
        launch = _hopper_convolver(channels, depth)
        grid, last = tuning.hopper_convolution_grid(gpu_of(x.device), plan.tokens, channels)
    else:
        prepare, launch, block, channel_blocks = _convolver(
            x.device, x.dtype, channels, depth, kept + 1
        )
        raw, features = features, features.new_empty(features.shape)
        prepare((plan.tokens,), raw, features, raw.stride(0))
        grid, last = (_blocks(plan.tokens, block) * channel_blocks,), weight.stride(0)
    launch(
        grid,
        x, features, weight, bias.contiguous(), history, out, *plan.arguments, slots,
        x.stride(0), features.stride(0), out.stride(0), last,
    )  # fmt: skip


class _Chunker(NamedTuple):
    prepare: Launcher
    scan: Launcher
    chunk: int
    scratch_width: int
    value_blocks: int


@cache
def _chunker(device: torch.device, dtype: torch.dtype, state: _Pool, hopper: bool) -> _Chunker:
    heads, value_dim, key_dim = state.shape
    gpu = gpu_of(device)
    chunking = tuning.chunks(gpu, dtype, key_dim, hopper)
    if hopper:  # these import Gluon
        from shared_ops.jet.kernels.hopper_prepare import hopper_prepare_chunks as prepare
        from shared_ops.jet.kernels.hopper_scan import hopper_scan_chunks as scan

        options, tiles = tuning.HOPPER_PREPARE, tuning.HOPPER_SCAN
    else:
        prepare, scan = prepare_chunks, scan_chunks
        options, tiles = {}, tuning.scan(gpu, dtype, chunking, value_dim)
    return _Chunker(
        Launcher(prepare, HEADS=heads, K=key_dim, **chunking, **options),
        Launcher(scan, **_state_constants(state), **chunking, **tiles),
        chunking["CHUNK"],
        tuning.scratch_width(chunking),
        _blocks(value_dim, tiles["BLOCK_V"]),
    )


def _run_chunks(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    gating: tuple[Any, ...],
    state: torch.Tensor,
    batch: _Batch,
    out: torch.Tensor,
    hopper: bool,
) -> None:
    """`gating` is g and beta, then A_log and dt_bias if q, k, g and beta are raw projections."""
    chunker = _chunker(q.device, q.dtype, _pool(state), hopper)
    if hopper and (v.data_ptr() | v.stride(0) | v.stride(1)) % 16:  # it copies 16 bytes at a time
        v = v.clone(memory_format=torch.contiguous_format)
    heads, prefills = state.shape[1], batch.sequences - batch.decodes
    chunks = batch.tokens // chunker.chunk + prefills
    scratch = q.new_empty(batch.tokens * heads * chunker.scratch_width)
    decays = q.new_empty(chunks * heads * chunker.chunk, dtype=torch.float32)
    chunker.prepare(
        (chunks * heads,),
        q, k, *gating, scratch, decays, *batch.arguments, batch.decodes,
        *q.stride()[:2], *k.stride()[:2], gating[0].stride(0), gating[1].stride(0),
    )  # fmt: skip
    chunker.scan(
        (prefills * heads * chunker.value_blocks,),
        v, scratch, decays, state, out, *batch.arguments, state.shape[0], batch.decodes,
        *v.stride()[:2], out.stride(0), state.stride(0),
    )  # fmt: skip


@cache
def _stepper(device: torch.device, state: _Pool) -> Launcher:
    _, value_dim, key_dim = state.shape
    return Launcher(
        delta_step, **_state_constants(state), **tuning.step(gpu_of(device), key_dim, value_dim)
    )


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    batch: SequenceBatch,
    out: torch.Tensor,
    raw_gates: tuple[torch.Tensor, torch.Tensor] | tuple[None, None] = (None, None),
    hopper: bool = False,
) -> None:
    """With A_log and dt_bias as `raw_gates`, q, k, g and beta are a layer's raw projections."""
    q, k, v, g, beta = map(dense_rows, (q, k, v, g, beta))
    plan = _batch(batch, q.shape[0])
    _stepper(q.device, _pool(state))(
        ((plan.sequences + 1) * q.shape[1],),
        q, k, v, g, beta, *raw_gates, state, out, *plan.arguments, state.shape[0], plan.decodes,
        *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], g.stride(0), beta.stride(0),
        out.stride(0), state.stride(0),
    )  # fmt: skip
    if not plan.decoding:
        _run_chunks(q, k, v, (g, beta, *raw_gates), state, plan, out, hopper)


@cache
def _normalizer(value_dim: int) -> tuple[Launcher, int]:
    block_v = tuning.power_of_two(value_dim)
    block = max(1, _NORM_TILE // block_v)
    return Launcher(normalize, V=value_dim, BLOCK_T=block, BLOCK_V=block_v), block


def gated_rms_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor
) -> None:
    x, gate = dense_rows(x), dense_rows(gate)
    tokens, heads, value_dim = x.shape
    launch, block = _normalizer(value_dim)
    launch(
        (_blocks(tokens, block), heads),
        x, gate, weight.contiguous(), out, eps, tokens,
        *x.stride()[:2], *gate.stride()[:2], out.stride(0),
    )  # fmt: skip


@cache
def _decoder(
    device: torch.device,
    dtype: torch.dtype,
    windows: _Pool,
    state: _Pool,
    features: int,
    hopper: bool,
) -> tuple[Launcher, Launcher, int, int | None]:
    """Also the first kernel's blocks of columns, and the tokens in a program: None for all."""
    gpu, (heads, value_dim, key_dim) = gpu_of(device), state.shape
    layout = projection_layout(heads, key_dim, value_dim, features)
    channels, taps = windows.shape[0], windows.shape[1] + 1
    overlap = hopper and tuning.taps_fit_registers(channels, features)
    if overlap:
        from shared_ops.jet.kernels.hopper_taps import hopper_generate_taps as kernel

        tiles, block = tuning.HOPPER_TAPS, None
    else:
        kernel, tiles = generate_taps, tuning.generate_taps(gpu, dtype, features)
        block = tiles["BLOCK_T"]
    column = layout.features.start
    generate = Launcher(
        kernel, FEATURES_COLUMN=column, CHANNELS=channels, R=features, W=taps, **tiles
    )
    step = Launcher(
        fused_step,
        K_COLUMN=layout.k.start,
        X_COLUMN=layout.v.start,
        GATE_COLUMN=layout.gate.start,
        DECAY_COLUMN=layout.decay.start,
        BETA_COLUMN=layout.beta.start,
        OVERLAP=overlap,
        **_window_constants(windows),
        **_state_constants(state),
        **tuning.step(gpu, key_dim, value_dim),
        **({"launch_pdl": True} if overlap else {}),
    )
    return generate, step, _blocks(channels * taps, tiles["BLOCK_N"]), block


def _decode(
    projected: torch.Tensor,
    weights: JetWeights,
    windows: torch.Tensor,
    state: torch.Tensor,
    batch: _Batch,
    out: torch.Tensor,
    hopper: bool,
) -> None:
    generator, bias, a_log, dt_bias, scale, eps = weights
    a_log, dt_bias, scale = a_log.contiguous(), dt_bias.contiguous(), scale.contiguous()
    generator, tokens, stride = dense_rows(generator), batch.tokens, projected.stride(0)
    generate, step, column_blocks, block = _decoder(
        projected.device, projected.dtype, _pool(windows), _pool(state), generator.shape[1], hopper
    )
    taps = projected.new_empty(tokens * generator.shape[0])
    generate(
        (column_blocks, _blocks(tokens, block or tokens)),
        projected, generator, bias.contiguous(), taps, tokens, stride, generator.stride(0),
    )  # fmt: skip
    step(
        ((batch.sequences + 1) * state.shape[1],),
        projected, taps, a_log, dt_bias, scale, windows, state, out, *batch.arguments,
        state.shape[0], eps, stride, out.stride(0), windows.stride(0), state.stride(0),
    )  # fmt: skip


def jet_core(
    projected: torch.Tensor,
    layout: ProjectionLayout,
    weights: JetWeights,
    conv_state: torch.Tensor,
    state: torch.Tensor,
    batch: SequenceBatch,
    out: torch.Tensor,
    hopper: bool = False,
) -> None:
    projected, plan = dense_rows(projected), _batch(batch, projected.shape[0])
    if plan.decoding and 0 < plan.tokens <= plan.sequences + _SPARE_DECODE_ROWS:
        _decode(projected, weights, conv_state, state, plan, out, hopper)
        return
    q, k, x, gate, features, decay, beta = (projected[:, part] for part in layout[:-1])
    generator = weights.taps_weight, weights.taps_bias
    dynamic_conv(x, features, *generator, conv_state, batch, out, hopper)
    # From here on, each kernel rewrites `out` in place.
    q, k, v, gate = (x.unflatten(1, (state.shape[1], -1)) for x in (q, k, out, gate))
    raw_gates = weights.a_log.contiguous(), weights.dt_bias.contiguous()
    gated_delta_rule(q, k, v, decay, beta, state, batch, v, raw_gates, hopper)
    gated_rms_norm(v, gate, weights.norm_weight, weights.norm_eps, v)


hopper_gated_delta_rule = partial(gated_delta_rule, hopper=True)
hopper_dynamic_conv = partial(dynamic_conv, hopper=True)
hopper_jet_core = partial(jet_core, hopper=True)
