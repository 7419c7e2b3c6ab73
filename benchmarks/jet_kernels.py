"""The Jet operators beside flash-linear-attention (fla), in bf16 with a float32 state."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.harness import Case, assert_near
from benchmarks.rivals import rival_module
from shared_ops import dynamic_conv, gated_delta_rule
from shared_ops.jet import (
    JetWeights,
    SequenceBatch,
    fused_swiglu,
    jet_core,
    project_token,
    projection_layout,
)
from shared_ops.runtime.devices import gluon_refusal

TAPS = 4
TOLERANCE = 1e-2


class Layer(NamedTuple):
    name: str
    heads: int
    key_dim: int
    value_dim: int


JET_2B, JET_4B = Layer("2B", 12, 96, 256), Layer("4B", 16, 128, 256)


def cases() -> Iterator[Case]:
    for sequences, length in ((1, 16384), (8, 2048), (64, 200)):
        yield recurrence_case(JET_2B, sequences, length)
    yield recurrence_case(JET_4B, 1, 16384)
    yield convolution_case(JET_2B, 8192)
    for batch in (1, 32, 256):
        yield recurrence_case(JET_2B, batch, 1)
    for batch in (1, 32, 100, 256):
        yield fused_decode_case(JET_2B, batch)
    yield fused_decode_case(JET_4B, 32)
    yield lone_mlp_case()
    if not gluon_refusal(torch.device("cuda", 0)):
        yield swiglu_case(8192)


def random_values(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def sequence_batch(sequences: int, length: int) -> SequenceBatch:
    index = torch.arange(sequences + 1, dtype=torch.int32, device="cuda")
    return SequenceBatch(index * length, index[:-1], index[:-1] >= 0)


def recurrence_case(layer: Layer, sequences: int, length: int) -> Case:
    _, heads, key_dim, value_dim = layer
    tokens = sequences * length
    q, k, v = (random_values(tokens, heads, size) for size in (key_dim, key_dim, value_dim))
    g, beta = -torch.rand(tokens, heads, device="cuda") / 10, random_values(tokens, heads).sigmoid()
    state = torch.randn(sequences, heads, value_dim, key_dim, device="cuda")
    cu_seqlens, state_slots, has_state, _ = sequence_batch(sequences, length)

    def run(pool: torch.Tensor, backend: str | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        out = gated_delta_rule(
            q, k, v, g, beta, pool,
            cu_seqlens=cu_seqlens, state_slots=state_slots, has_state=has_state, backend=backend,
        )  # fmt: skip
        return out, pool

    q_, k_, v_, g_, beta_ = (x.unflatten(0, (sequences, length)) for x in (q, k, v, g, beta))
    keys_first = state.mT.contiguous()

    def fla() -> tuple[torch.Tensor, torch.Tensor]:
        ops = rival_module("fla.ops.gated_delta_rule")
        op = ops.chunk_gated_delta_rule if length > 1 else ops.fused_recurrent_gated_delta_rule
        out, final = op(
            q_, k_, v_, g=g_, beta=beta_,
            initial_state=keys_first, output_final_state=True, use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        return out.flatten(0, 1), final.mT

    expected = run(state.clone(), "reference")
    work = f"prefill {sequences} × {length}" if length > 1 else f"decode, batch {sequences}"
    return Case(
        name=f"{layer.name} gated delta rule {work}",
        ours=lambda: run(state),
        rivals={"fla": fla},
        check=lambda contender, results: _check(contender, results, expected),
        flops=6 * v.numel() * key_dim,
        memory_bytes=2 * (q.nbytes + v.nbytes + state.nbytes),
    )


def convolution_case(layer: Layer, length: int) -> Case:
    channels = layer.heads * layer.value_dim
    features = channels // 8
    inputs = random_values(length, channels), random_values(length, features)
    weight = random_values(channels * TAPS, features) * features**-0.5
    bias, windows = random_values(channels * TAPS), random_values(1, TAPS - 1, channels).mT
    cu_seqlens, state_slots, has_state, _ = sequence_batch(1, length)
    fresh = ~has_state

    def run(backend: str | None = None) -> torch.Tensor:
        return dynamic_conv(
            *inputs, weight, bias, windows,
            cu_seqlens=cu_seqlens, state_slots=state_slots, has_state=fresh, backend=backend,
        )  # fmt: skip

    expected = run("reference")
    return Case(
        name=f"{layer.name} dynamic convolution, {length} tokens",
        ours=run,
        rivals={},
        check=lambda contender, result: assert_near(contender, result, expected, TOLERANCE),
        flops=2 * length * weight.numel(),
        memory_bytes=2 * inputs[0].nbytes + inputs[1].nbytes + weight.nbytes,
    )


def swiglu_case(tokens: int, hidden: int = 1536, inner: int = 8960) -> Case:
    x, weight = random_values(tokens, hidden), random_values(2 * inner, hidden) * hidden**-0.5

    def activate(projected: torch.Tensor) -> torch.Tensor:
        return F.silu(projected[:, :inner]) * projected[:, inner:]

    def check(contender: str, result: torch.Tensor) -> None:
        activated = result if contender == "twinhull" else activate(result)
        assert_near(contender, activated, expected, TOLERANCE)

    expected = activate(F.linear(x.float(), weight.float()))
    return Case(
        name=f"2B gate and up projections with SwiGLU, {tokens} tokens",
        ours=lambda: fused_swiglu(x, weight),
        rivals={"cuBLAS, projections alone": lambda: F.linear(x, weight)},
        check=check,
        flops=2 * tokens * weight.numel(),
        memory_bytes=x.nbytes * (1 + inner / hidden) + weight.nbytes,
    )


def lone_mlp_case(hidden: int = 1536, inner: int = 8960) -> Case:
    """Ours also normalises, activates and adds the residual."""
    x, scale = random_values(1, hidden), random_values(hidden)
    gate_up = random_values(2 * inner, hidden) * hidden**-0.5
    down = random_values(hidden, inner) * inner**-0.5

    def run(backend: str | None = None) -> torch.Tensor:
        project = partial(project_token, constant_weights=True, backend=backend)
        return project(project(x, gate_up, norm_weight=scale, gated=True), down, addend=x)

    def projections(x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
        return F.linear(F.linear(x, gate_up)[:, :inner], down)

    whole, bare = run("reference"), projections(x.float(), gate_up.float(), down.float())
    return Case(
        name="2B MLP, 1 token",
        ours=run,
        rivals={"cuBLAS, projections alone": lambda: projections(x, gate_up, down)},
        check=lambda contender, result: assert_near(
            contender, result, whole if contender == "twinhull" else bare, TOLERANCE
        ),
        memory_bytes=gate_up.nbytes + down.nbytes,
    )


def fused_decode_case(layer: Layer, sequences: int) -> Case:
    """Ours also generates the taps, convolves and normalises. fla runs the recurrence alone."""
    _, heads, key_dim, value_dim = layer
    channels = heads * value_dim
    features = channels // 8
    projected = random_values(
        sequences, projection_layout(heads, key_dim, value_dim, features).width
    )
    weights = JetWeights(
        taps_weight=random_values(channels * TAPS, features) * features**-0.5,
        taps_bias=random_values(channels * TAPS),
        a_log=random_values(heads).float(),
        dt_bias=random_values(heads).float() - 4,
        norm_weight=random_values(value_dim),
        norm_eps=1e-5,
    )
    windows = random_values(sequences, TAPS - 1, channels).mT
    state = torch.randn(sequences, heads, value_dim, key_dim, device="cuda")
    batch = sequence_batch(sequences, 1)

    def run(*pools: torch.Tensor, backend: str | None = None) -> tuple[torch.Tensor, ...]:
        return jet_core(projected, weights, pools[0], pools[1], batch, backend=backend), *pools

    expected = run(windows.clone(), state.clone(), backend="reference")
    recurrence = recurrence_case(layer, sequences, 1)

    def check(contender: str, results: Any) -> None:
        if contender == "twinhull":
            _check(contender, results, expected)
        else:
            recurrence.check(contender, results)

    return Case(
        name=f"{layer.name} convolution, recurrence and norm, batch {sequences}",
        ours=lambda: run(windows, state),
        rivals={"fla, recurrence alone": recurrence.rivals["fla"]},
        check=check,
        flops=2 * sequences * weights.taps_weight.numel(),
        memory_bytes=2 * (state.nbytes + windows.nbytes)
        + weights.taps_weight.nbytes
        + projected.nbytes,
    )


def _check(contender: str, results: Any, expected: tuple[torch.Tensor, ...]) -> None:
    for result, wanted in zip(results, expected, strict=True):
        assert_near(contender, result, wanted, TOLERANCE)
