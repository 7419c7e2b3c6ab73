"""Pooling, mHC, rope and the experts at the released widths, compiled ahead of time."""

import math

import pytest
import torch

import shared_ops as ops
from tests.support.ahead_of_time import (
    TRITON_RELEASES,
    assert_fit,
    cases,
    compile_launches,
    path_of_triton,
)

pytestmark = pytest.mark.slow

TRITON = {"backend": "triton"}


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def indices(*shape):
    """At an address that moves with the batch, as an engine's slices do."""
    odd = shape[0] % 2
    return torch.empty(odd + math.prod(shape), dtype=torch.int32)[odd:].view(shape)


def tables():
    return torch.empty(64, 64).chunk(2, 1)


def latent_inputs(tokens):
    kv, rows = torch.empty(tokens + 1, 64, 656, dtype=torch.uint8), half(tokens, 576)
    call = half(tokens, 8, 256), half(8, 192, 512), rows, indices(tokens), tables(), kv
    steps = {"norm_weight": half(512), "norm_eps": 1e-6, "kv_format": "fp8_ds_mla_pow2"}
    ops.prepare_latent_inputs(*call, indices(tokens), **steps, **TRITON)


def pool(tokens, ratio=4, dim=512, overlap=True, page_size=4, finished=True):
    width = dim * (1 + overlap)
    memory = torch.empty(tokens, page_size or 128, 2 * width)
    state = ops.PoolState(*memory.chunk(2, 2), indices(tokens, tokens), page_size)
    inputs = *torch.empty(tokens, 2 * width).chunk(2, 1), torch.empty(ratio, width)
    steps = {"norm_weight": half(dim), "rope": tables()} if finished else {}
    batch = indices(tokens), indices(tokens)
    ops.gated_pool(*inputs, state, *batch, overlap=overlap, **steps, **TRITON)


def mhc(tokens, hidden=4096, dtype=torch.bfloat16):
    streams, weights = half(tokens, 4, hidden).to(dtype), torch.empty(24, 4 * hidden)
    call = streams, weights, torch.empty(3), torch.empty(24)
    x, post, comb = ops.mhc_pre(*call, norm_weight=half(hidden), **TRITON)
    ops.mhc_post(x, streams, post, comb, **TRITON)


def experts(tokens, weight_format):
    """Two of V4-Flash's, so that 17 tokens take the larger tile."""
    stored = {"weight_format": weight_format}
    for name, (rows, columns) in (("gate_up", (4096, 4096)), ("down", (4096, 2048))):
        if weight_format == "mxfp4":
            stored[name] = torch.empty(2, rows, columns // 2, dtype=torch.uint8)
            stored[f"{name}_scales"] = torch.empty(2, rows, columns // 32, dtype=torch.uint8)
        elif weight_format == "fp8_block":
            stored[name] = torch.empty(2, rows, columns, dtype=torch.float8_e4m3fn)
            stored[f"{name}_scales"] = torch.empty(2, rows // 128, columns // 128)
        else:
            stored[name] = half(2, rows, columns)
    routing = {"expert_ids": indices(tokens, 6), "expert_weights": torch.empty(tokens, 6)}
    ops.routed_experts(half(tokens, 4096), **stored, **routing, limit=10, **TRITON)


def serve_growing_batches(weight_format):
    for tokens in (1, 16, 17, 300):
        ops.apply_rope(half(tokens, 64, 512), indices(tokens), tables(), norm_eps=1e-6, **TRITON)
        latent_inputs(tokens)
        pool(tokens)
        ops.pools_to_tokens(indices(tokens, 512), indices(tokens), 4, **TRITON)
        mhc(tokens)
        experts(tokens, weight_format)


def serve_the_other_layers():
    out = half(1, 64, 512)
    ops.apply_rope(out, indices(1), tables(), inverse=True, out=out, **TRITON)
    pool(1, ratio=128, overlap=False, page_size=None)
    pool(1, dim=128, overlap=False, finished=False)
    mhc(1, 7168, torch.float32)
    weights = torch.empty(4, 4 * 7168), torch.empty(1), torch.empty(4)
    ops.mhc_head(half(1, 4, 7168), *weights, **TRITON)
    experts(1, "plain")


def assert_the_first_batch_compiles_all(launches, arch):
    assert_fit(launches, arch)
    first = launches[: [launch.kernel for launch in launches].index("sum_pairs") + 1]
    assert {launch.binary for launch in launches} == {launch.binary for launch in first}
    assert len({launch.kernel for launch in first}) == 11


@pytest.mark.parametrize("arch", cases([80, 89, 90, 100, 120]))
def test_the_first_batch_compiles_every_kernel_and_they_fit(arch):
    """The weight formats take turns. Block-fp8 meets sm80 under the oldest Triton."""
    weight_format = "mxfp4" if arch in (80, 90, 120) else "fp8_block"
    launches = compile_launches(serve_growing_batches, arch, weight_format)
    assert_the_first_batch_compiles_all(launches, arch)


def test_the_other_layers_fit_the_tightest_gpu():
    assert_fit(compile_launches(serve_the_other_layers, 86), 86)


def test_under_the_oldest_triton():
    path = path_of_triton(TRITON_RELEASES[0])
    launches = compile_launches(serve_growing_batches, 80, "fp8_block", triton_path=path)
    assert_the_first_batch_compiles_all(launches, 80)
