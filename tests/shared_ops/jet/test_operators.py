"""The recurrent operators against float64 formulas, on both backends."""

import pytest
import torch

from shared_ops import gated_rms_norm
from testbed.cases.jet_formulas import rms_norm
from tests.shared_ops.jet.problems import BACKENDS, KINDS, TOLERANCES, Convolution, Core, DeltaRule
from tests.support.tensors import relative_error

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
each_kind = pytest.mark.parametrize("kind", KINDS)
HALVES = (torch.float16, torch.bfloat16)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_a_mixed_batch(kind, dtype, backend, device):
    problem = kind(
        lengths=[1, 70, 0, 2, 3, 1],
        slots=[3, 0, 5, 1, -1, 4],
        resumes=[True, True, False, True, True, False],
        padding=2,
        heads=1,
        dtype=dtype,
        gap=8,
        device=device,
    )
    problem.check(problem.run(backend))


@each_kind
def test_padding_leaves_the_last_slot_alone(kind, backend, device):
    """sglang#23353: slot −1 indexed the pool from its end."""
    problem = kind(lengths=[1, 1], slots=[2, -1], resumes=[True, True], device=device)
    for pool in problem.pools:
        pool[-1] = 7
    out = problem.run(backend)
    for pool in problem.pools:
        assert (pool[-1] == 7).all()
        pool[-1] = torch.nan
    problem.check(out)


@pytest.mark.parametrize(("key_dim", "value_dim"), [(96, 256), (128, 256), (1, 1), (200, 3)])
def test_head_sizes(key_dim, value_dim, backend, device):
    sizes = {"heads": 1, "key_dim": key_dim, "value_dim": value_dim}
    problem = DeltaRule(
        lengths=[66, 1], resumes=[True, True], **sizes, dtype=torch.bfloat16, device=device
    )
    problem.check(problem.run(backend))


@pytest.mark.parametrize("state_dtype", HALVES, ids=str)
def test_a_16_bit_state(state_dtype, backend, device):
    problem = Core(lengths=[1, 5, 9], heads=1, state_dtype=state_dtype, device=device)
    problem.check(problem.run(backend))


@pytest.mark.parametrize("taps", [1, 2, 4, 7])
def test_prompts_shorter_than_the_window(taps, backend, device):
    problem = Convolution(lengths=[1, 1, 2, 2, 3, 3], taps=taps, ages_first=True, device=device)
    problem.check(problem.run(backend))


@pytest.mark.parametrize("num_decodes", [1, 2, 9])
def test_any_decode_hint_is_correct(num_decodes, backend, device):
    problem = Core(lengths=[1, 3, 5, 1], heads=1, device=device)
    problem.batch = problem.batch._replace(num_decodes=num_decodes)
    problem.check(problem.run(backend))


@each_kind
@pytest.mark.parametrize(("lengths", "padding"), [([], 0), ([0], 0), ([], 3), ([0, 0, 3], 0)])
def test_batches_with_little_in_them(kind, lengths, padding, backend, device):
    problem = kind(lengths=lengths, padding=padding, heads=1, device=device)
    problem.check(problem.run(backend))


@pytest.mark.parametrize("g", [0.0, -1e4, -torch.inf])
def test_extreme_decays(g, backend, device):
    problem = DeltaRule(lengths=[40, 1], resumes=[True, True], heads=1, device=device)
    problem.inputs[3][[3, 35, 40]] = g
    problem.check(problem.run(backend))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_one_key_repeated_at_full_strength(dtype, backend, device):
    """The worst case for the chunk's triangular inverse: a power series for it reaches 1e17."""
    problem = DeltaRule(lengths=[64], heads=1, dtype=dtype, device=device)
    _, k, _, g, beta = problem.inputs
    k[1:], g[:], beta[:] = k[0], 0, 1
    problem.check(problem.run(backend))


def test_zero_keys_and_queries(backend, device):
    problem = DeltaRule(lengths=[9], heads=1, dtype=torch.float16, device=device)
    q, k, v, _, _ = problem.inputs
    q[2], k[4] = 0, 0
    v *= 200
    problem.check(problem.run(backend))


@each_kind
def test_nan_stays_within_its_sequence(kind, backend, device):
    problem = kind(lengths=[3, 3, 3], heads=1, device=device)
    for x in problem.inputs:
        x[3:6] = torch.nan
    out = problem.run(backend)
    assert out[3:6].isnan().all()
    out[3:6], problem.slots[1] = 0, -1
    problem.check(out)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("value_dim", [256, 21])
def test_the_gated_norm(dtype, value_dim, backend, device):
    x, gate = torch.randn(19, 3, 2 * value_dim, device=device).to(dtype).chunk(2, -1)
    weight = torch.randn(value_dim, device=device).to(dtype)
    expected = rms_norm(x.double(), weight.double(), 0.1) * torch.nn.functional.silu(gate.double())
    out = gated_rms_norm(x, gate, weight, 0.1, backend=backend)
    assert out.dtype == dtype
    assert relative_error(out, expected) < TOLERANCES[dtype]
