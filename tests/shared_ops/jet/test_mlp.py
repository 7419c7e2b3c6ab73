"""The fused half of the MLP, against float64."""

import math
import os
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from shared_ops.jet import fused_swiglu, prepare_swiglu
from tests.support.ahead_of_time import (
    TRITON_RELEASES,
    assert_fit,
    cases,
    compile_launches,
    path_of_triton,
)
from tests.support.memory import scratch_bytes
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


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_the_reference_across_its_pieces(device, dtype):
    x, weight = operands(1030, 1027, 12, device, dtype)
    assert_exact_to_rounding(fused_swiglu(x, weight, backend="reference"), x, weight)


def test_the_references_scratch_does_not_grow():
    problems = (operands(size, size, 8) for size in (2048, 4096))
    small, large = (scratch_bytes(lambda p=problem: fused_swiglu(*p))[0] for problem in problems)
    assert 0 < large <= small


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


def serve_without_hopper():
    x, weight = operands(4, 8, 8)
    with patch.dict(os.environ, TWINHULL_BACKEND="triton"):
        assert prepare_swiglu(weight) == math.inf
        assert_exact_to_rounding(fused_swiglu(x, weight), x, weight)


@pytest.mark.slow
def test_the_backend_setting_rules_the_kernel_out():
    assert not compile_launches(serve_without_hopper, 90)


@pytest.mark.slow
@pytest.mark.parametrize("release", cases(TRITON_RELEASES))
def test_it_compiles_once_while_preparing(release):
    launches = compile_launches(prepare_and_serve, 90, triton_path=path_of_triton(release))
    assert_fit(launches, 90)
    assert len(launches) == 4
    assert len({launch.binary for launch in launches}) == 1


def refuse_unsuited_weights():
    for shape, dtype, reason in [
        ((12, 8), BF16, "multiples of 8"),
        ((8, 12), BF16, "multiples of 8"),
        ((8, 8), torch.float32, "its dtype must be"),
    ]:
        x, weight = operands(4, *shape, dtype=dtype)
        assert prepare_swiglu(weight) == math.inf
        with pytest.raises(ValueError, match=reason):
            fused_swiglu(x, weight, backend="hopper")


@pytest.mark.slow
def test_what_the_kernel_cannot_run_is_never_chosen_and_is_refused():
    assert not compile_launches(refuse_unsuited_weights, 90)


def test_other_devices_keep_the_engines_layers():
    assert prepare_swiglu(operands(0, 8, 8)[1]) == math.inf


def test_a_weight_with_an_odd_row():
    x, weight = operands(4, 8, 8)
    with pytest.raises(ValueError, match="as many up rows as gate rows"):
        fused_swiglu(x, weight[1:])
