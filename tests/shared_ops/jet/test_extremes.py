"""Legal extremes give the float64 answer or a visible NaN, whatever mode PyTorch is in."""

import pytest
import torch

from shared_ops import gated_rms_norm
from testbed.cases.jet_formulas import delta_rule
from tests.shared_ops.jet.problems import KINDS, TOLERANCES, Core, DeltaRule
from tests.support.memory import scratch_bytes
from tests.support.tensors import relative_error

each_kind = pytest.mark.parametrize("kind", KINDS)
EVERY_BACKEND = {"heads": 1, "key_dim": 96, "value_dim": 64}  # sizes that `hopper` takes too


@pytest.mark.parametrize("length", [1, 70], ids=["decode", "prefill"])
@pytest.mark.parametrize("kind", [DeltaRule, Core])
def test_a_state_beyond_float16(kind, length, backend, device):
    """attention-gym#464"""
    problem = kind(lengths=[length], **EVERY_BACKEND, dtype=torch.float16, device=device)
    problem.initial[-1][1, 0, 5, 7] = 70_000
    problem.reset()
    problem.check(problem.run(backend))


def test_writes_beyond_float16(backend, device):
    """With one key and alternating values, each write is twice a value."""
    problem = DeltaRule(lengths=[70], **EVERY_BACKEND, dtype=torch.float16, device=device)
    _, k, v, g, beta = problem.inputs
    k[1:], v[0::2], v[1::2], g[:], beta[:] = k[0], 60_000, -60_000, 0, 1
    problem.check(problem.run(backend))


def test_a_state_below_float16(backend, device):
    problem = DeltaRule(lengths=[70], **EVERY_BACKEND, dtype=torch.float16, device=device)
    problem.inputs[2].zero_()
    problem.initial[0] *= 1e-9
    problem.reset()
    problem.run(backend)
    _, expected = problem.exact(slice(None), problem.initial[0][1].double())
    assert relative_error(problem.pools[0][1], expected) < TOLERANCES[torch.float16]


@pytest.mark.parametrize(
    ("dtype", "large"), [(torch.float16, "state"), (torch.bfloat16, "state"), (torch.bfloat16, "v")]
)
def test_a_huge_memory_behind_a_tiny_decay(dtype, large, backend, device):
    """Neither 1e9 nor exp(−20) is a float16, but their product is 2."""
    problem = DeltaRule(lengths=[9], **EVERY_BACKEND, dtype=dtype, device=device)
    _, _, v, g, _ = problem.inputs
    (problem.initial[0] if large == "state" else v[0]).mul_(1e9)
    g[1] = -20
    problem.reset()
    out = problem.run(backend)
    expected, state = problem.exact(slice(None), problem.initial[0][1].double())
    assert relative_error(out[1:], expected[1:]) < TOLERANCES[dtype]
    assert relative_error(problem.pools[0][1], state) < TOLERANCES[dtype]


def _nearly_parallel(keys, spread):
    keys.copy_(keys[0] + spread * torch.randn_like(keys))


def _fresh_prompt(kind, length, device):
    return kind(
        lengths=[length], resumes=[False], **EVERY_BACKEND, dtype=torch.bfloat16, device=device
    )


@pytest.mark.parametrize("spread", [0, 0.01], ids=["repeated", "nearly parallel"])
@pytest.mark.parametrize("kind", [DeltaRule, Core])
def test_parallel_keys_that_never_decay(kind, spread, backend, device):
    """Each write all but undoes the last. Rounding the keys or the writes to bfloat16 gives 2%."""
    problem = _fresh_prompt(kind, 192, device)
    if kind is Core:
        _, k, _, _, _, decay, beta = problem.layout.split(problem.inputs[0])
        decay[:], beta[:] = -30, 30
    else:
        _, k, _, g, beta = problem.inputs
        g[:], beta[:] = 0, 1
    _nearly_parallel(k, spread)
    problem.check(problem.run(backend))


def test_a_long_run_of_parallel_keys_errs_less_than_their_own_rounding(backend, device):
    """The float64 answer itself moves by 7% when the keys move by up to half an ulp."""
    problem = _fresh_prompt(DeltaRule, 2048, device)
    q, k, v, g, beta = problem.inputs
    g[:], beta[:] = 0, 1
    _nearly_parallel(k, 0.01)
    empty = torch.zeros_like(problem.pools[0][1], dtype=torch.float64)
    ulp = torch.finfo(k.dtype).eps * k.double().abs().log2().floor().exp2()
    moved = delta_rule(q, k + ulp * (torch.rand_like(ulp) - 0.5), v, g, beta, empty)
    results = problem.run(backend), problem.pools[0][1]
    for ours, nearby, exact in zip(results, moved, problem.exact(slice(None), empty), strict=True):
        assert relative_error(ours, exact) < relative_error(nearby, exact) / 3


def test_keys_far_below_the_norms_epsilon(backend, device):
    """Normalised, they would be among float16's subnormals."""
    problem = _fresh_prompt(DeltaRule, 70, device)
    problem.inputs[1].mul_(1e-10)
    problem.check(problem.run(backend))


@pytest.mark.parametrize("length", [1, 9], ids=["decode", "prefill"])
@pytest.mark.parametrize("index", [0, 1], ids=["q", "k"])
def test_a_length_that_overflows_float32_is_nan(index, length, backend, device):
    problem = DeltaRule(lengths=[length], **EVERY_BACKEND, dtype=torch.bfloat16, device=device)
    problem.inputs[index][-1] *= 1e30
    assert problem.run(backend)[-1].isnan().all()


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_a_mean_square_that_overflows_float32_is_nan(backend, device):
    x = torch.full((1, 1, 8), 1e30, device=device)
    assert gated_rms_norm(x, torch.ones_like(x), x.new_ones(8), backend=backend).isnan().all()


@each_kind
@pytest.mark.parametrize(
    ("tokens", "bounds"),
    [(70, [0, 50, 20, 70]), (70, [35, 35]), (70, [0, 71]), (70, [-1, 70]), (3, [0, 2, 1, 3])],
    ids=str,
)
def test_malformed_offsets_give_nan_and_write_no_state(kind, tokens, bounds, kernels, device):
    """Three sequences of three tokens take the decode path."""
    lengths = [1] * (len(bounds) - 2) + [tokens + 2 - len(bounds)]
    sizes = EVERY_BACKEND | {"features": 128, "value_dim": 128}
    problem = kind(lengths=lengths, **sizes, dtype=torch.bfloat16, device=device)
    problem.batch.cu_seqlens.copy_(torch.tensor(bounds))
    if kind is Core:
        problem.out.zero_()
    assert problem.run(kernels).isnan().all()
    torch.testing.assert_close(problem.pools, problem.initial, rtol=0, atol=0, equal_nan=True)
    for guard in problem.guards:
        guard.assert_intact()


@each_kind
def test_backward_raises_and_no_pool_joins_a_graph(kind, backend, device):
    problem = kind(lengths=[1, 3], **EVERY_BACKEND, dtype=torch.bfloat16, device=device)
    problem.inputs[0] = problem.inputs[0].clone().requires_grad_()
    out = problem.run(backend)
    assert not any(pool.requires_grad for pool in problem.pools)
    problem.check(out.detach())
    with pytest.raises(RuntimeError, match="computes no gradients"):
        out.sum().backward()


@each_kind
def test_autocast_changes_nothing(kind, device):
    problem = kind(lengths=[1, 70], device=device)
    with torch.autocast(device.type, torch.bfloat16):
        out = problem.run("reference")
    problem.check(out)


@each_kind
def test_the_references_scratch_does_not_grow_with_the_batch(kind):
    problems = [kind(lengths=[tokens], device="cpu") for tokens in (600, 2400)]
    small, large = (scratch_bytes(lambda p=problem: p.run("reference"))[0] for problem in problems)
    assert 0 < large <= small
