"""The fused half of the MLP, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from shared_ops.jet.mlp import fused_swiglu, prepare_swiglu
from tests.support.ahead_of_time import (
    TRITON_RELEASES,
    assert_fit,
    compile_launches,
    path_of_triton,
)
from tests.support.tensors import capture_graph, needs_hopper, no_host_sync

BF16 = torch.bfloat16


def operands(tokens, inner, hidden, device="cpu", dtype=BF16):
    x = torch.randn(tokens, hidden, device=device, dtype=dtype)
    return x, torch.randn(2 * inner, hidden, device=device, dtype=dtype) * hidden**-0.5


def assert_exact_to_rounding(out, x, weight):
    gate, up = F.linear(x.double(), weight.double()).chunk(2, 1)
    eps = torch.finfo(x.dtype).eps
    torch.testing.assert_close(out.double(), F.silu(gate) * up, rtol=eps, atol=1e-4)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(("inner", "hidden"), [(8960, 1536), (2248, 200), (8, 8)])
def test_any_token_count_is_right_and_repeatable(device, inner, hidden, dtype):
    for tokens in (0, 1, 65, 128, 2177, 8192):
        x, weight = operands(tokens, inner, hidden, device, dtype)
        out = fused_swiglu(x, weight)
        assert_exact_to_rounding(out, x, weight)
        assert all(torch.equal(out, fused_swiglu(x, weight)) for _ in range(3))


@pytest.mark.gpu
@needs_hopper
def test_extreme_gates_saturate(device):
    x = torch.zeros(3, 8, device=device, dtype=BF16)
    x[:, 0], x[:, 1] = torch.tensor([-1000, 0, 1000]), 2
    weight = torch.eye(8, device=device, dtype=BF16)[:2].repeat_interleave(8, 0)
    assert fused_swiglu(x, weight)[:, 0].tolist() == [0, 0, 2000]


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("first", [8, 3])
def test_a_slice_of_wider_rows_replays_in_a_cuda_graph(device, first):
    _, weight = operands(0, 2248, 200, device)
    x = torch.full((300, 256), math.nan, device=device, dtype=BF16)[:, first : first + 200]
    graph, out = capture_graph(lambda: fused_swiglu(x, weight))
    with no_host_sync():
        fused_swiglu(x, weight)
    x.normal_()
    graph.replay()
    assert_exact_to_rounding(out, x, weight)


def prepare_and_serve():
    x, weight = operands(1500, 8960, 1536)
    assert prepare_swiglu(weight) == 1024
    for tokens in (1, 128, 1500):
        fused_swiglu(x[:tokens], weight)


@pytest.mark.slow
@pytest.mark.parametrize("release", TRITON_RELEASES)
def test_it_compiles_once_while_preparing(release):
    launches = compile_launches(prepare_and_serve, 90, triton_path=path_of_triton(release))
    assert_fit(launches, 90)
    assert len(launches) == 4
    assert len({launch.binary for launch in launches}) == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((8, 8), BF16, "sm90"),
        ((12, 8), BF16, "multiples of 8"),
        ((8, 12), BF16, "multiples of 8"),
        ((8, 8), torch.float32, "weight"),
    ],
)
def test_what_it_cannot_run_is_never_chosen_and_is_refused(shape, dtype, reason):
    x, weight = operands(4, *shape, dtype=dtype)
    assert prepare_swiglu(weight) == math.inf
    with pytest.raises((ValueError, TypeError), match=reason):
        fused_swiglu(x, weight)
