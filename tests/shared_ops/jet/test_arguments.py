"""Bad arguments are refused by name before any state is written; good ones trace."""

import pytest
import torch

from shared_ops import gated_rms_norm
from tests.shared_ops.jet.problems import KINDS, Convolution, Core, DeltaRule

each_kind = pytest.mark.parametrize("kind", KINDS)


def assert_refused(problem, message, backend=None):
    before = [pool.clone() for pool in problem.pools]
    with pytest.raises((ValueError, TypeError), match=message):
        problem.run(backend)
    torch.testing.assert_close(problem.pools, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "index", "spoil", "message"),
    [
        (DeltaRule, 0, torch.Tensor.double, "q must be torch.float16"),
        (DeltaRule, 1, lambda k: k[..., 1:], "k must have shape"),
        (DeltaRule, 2, torch.Tensor.half, "v must be torch.float32"),
        (DeltaRule, 2, lambda v: v[..., 1:], "state must have shape"),
        (DeltaRule, 3, lambda g: g[1:], "g must have shape"),
        (DeltaRule, 4, lambda beta: beta.to("meta"), "beta must be on device"),
        (Convolution, 0, lambda x: x[:, 1:], "state must have shape"),
        (Convolution, 1, lambda features: features[:, 1:], "weight must have shape"),
        (Core, 0, lambda projected: projected[:, 1:], "projected must be 192 wide"),
    ],
)
def test_a_bad_input(kind, index, spoil, message, device):
    problem = kind(lengths=[3, 1], device=device)
    problem.inputs[index] = spoil(problem.inputs[index])
    assert_refused(problem, message)


@each_kind
@pytest.mark.parametrize(
    ("field", "value"),
    [("cu_seqlens", [0, 4]), ("state_slots", [1.0, 2.0]), ("has_state", [1, 0])],
)
def test_a_misshapen_batch(kind, field, value, device):
    problem = kind(lengths=[3, 1], device=device)
    problem.batch = problem.batch._replace(**{field: torch.tensor(value, device=device)})
    assert_refused(problem, f"{field} must")


@each_kind
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("cu_seqlens", [0, 5, 4]),
        ("cu_seqlens", [0, 3, 9]),
        ("cu_seqlens", [2, 2, 2]),
        ("state_slots", [1, 99]),
        ("state_slots", [1, 1]),
    ],
)
def test_the_reference_also_checks_values(kind, field, value, device):
    problem = kind(lengths=[3, 1], device=device)
    problem.batch = problem.batch._replace(**{field: torch.tensor(value, device=device)})
    assert_refused(problem, field, "reference")


@each_kind
def test_the_kernels_answer_a_slot_past_the_pool_with_nan(kind, device):
    problem = kind(lengths=[3, 1, 2], slots=[-1, -1, 0], heads=1, device=device)
    for x in problem.inputs:
        x[:4] = 0
    problem.batch.state_slots[:2] = torch.tensor([len(problem.pools[0]), 2**31 - 1])
    out = problem.run("triton")
    assert out[:4].isnan().all()
    out[:4] = 0
    problem.check(out)


def test_a_state_with_strided_keys(device):
    problem = DeltaRule(lengths=[1], device=device)
    problem.pools[0] = problem.pools[0].mT.contiguous().mT
    assert_refused(problem, "state must have stride 1")


def test_an_output_whose_rows_overlap(device):
    problem = Core(lengths=[3, 1], device=device)
    problem.out = problem.out[:1].expand_as(problem.out)
    assert_refused(problem, "out must not overlap itself", "triton")


def test_an_output_that_overlaps_the_input(device):
    problem = Core(lengths=[3, 1], device=device)
    problem.out = problem.inputs[0][:, : problem.channels]
    assert_refused(problem, "out is written in place, and must not overlap projected")


@each_kind
@pytest.mark.parametrize("index", [0, -1])
def test_a_pool_made_by_expand(kind, index, device):
    problem = kind(lengths=[3, 1], device=device)
    problem.pools[index] = problem.pools[index][2:3].expand_as(problem.pools[index])
    assert_refused(problem, "state must not overlap itself")


def test_sizes_past_the_kernels_limits(device):
    assert_refused(DeltaRule(lengths=[1], key_dim=513, device=device), "up to 512", "triton")
    assert_refused(Convolution(lengths=[1], taps=17, device=device), "up to 16 taps", "triton")


@pytest.mark.parametrize("eps", [0, float("nan"), "1e-5"])
def test_a_bad_eps(eps):
    x = torch.ones(1, 1, 4)
    with pytest.raises((ValueError, TypeError), match="eps must be"):
        gated_rms_norm(x, x, x[0, 0], eps)


@pytest.mark.slow
@each_kind
def test_torch_compile_traces_the_whole_call(kind, device):
    problem = kind(lengths=[1, 5], device=device)
    problem.check(torch.compile(problem.run, fullgraph=True, backend="aot_eager")())
