"""What only a GPU can show: real sizes, CUDA graphs, 64-bit offsets, and agreement with fla."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from tests.shared_ops.jet.problems import JET_2B, JET_4B, KINDS, Convolution, Core, DeltaRule
from tests.support.tensors import capture_graph, needs_hopper, no_host_sync, relative_error

pytestmark = pytest.mark.gpu
each_model = pytest.mark.parametrize("sizes", [JET_2B, JET_4B], ids=["2B", "4B"])


@each_model
@pytest.mark.parametrize("lengths", [[1] * 70, [1, 1, 700, 1, 129, 2, 64]], ids=["decode", "mixed"])
def test_a_real_layer_without_host_syncs(sizes, lengths, device):
    problem = Core(lengths=lengths, padding=0, ages_first=True, **sizes, device=device)
    with no_host_sync():
        out = problem.run()
    problem.check(out)


@pytest.mark.parametrize("lengths", [[130], [70, 33, 2, 64]], ids=["narrow", "wide"])
def test_both_tunings_of_the_portable_scan(lengths, device):
    problem = DeltaRule(lengths=lengths, **JET_2B, device=device)
    problem.check(problem.run("triton"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lengths", [[1, 1, 1], [1, 70, 9]], ids=["decode", "mixed"])
def test_a_cuda_graph_follows_its_inputs(kind, lengths, device):
    captured = kind(lengths=lengths, device=device)
    graph, out = capture_graph(captured.run)
    other = kind(
        lengths=lengths[::-1], slots=[1, -1, 2], resumes=[False, True, True], device=device
    )
    captured.become(other)
    graph.replay()
    captured.check(out)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lengths", [[1, 1, 1], [1, 70, 9]], ids=["decode", "mixed"])
def test_repeated_calls_follow_their_own_tensors(kind, lengths, device):
    """From the second call on, each kernel is launched without Triton binding its arguments."""
    for problem in [kind(lengths=lengths, device=device) for _ in range(4)]:
        problem.check(problem.run())


@each_model
def test_results_repeat_bitwise(sizes, device):
    """The decode kernels overlap, so a missing wait between them would show as a moving result."""
    problem = Core(lengths=[1] * 40, ages_first=True, **sizes, device=device)
    first = problem.run().clone()
    for _ in range(50):
        problem.reset()
        assert torch.equal(problem.run(), first)


@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.xdist_group("gigabytes")
def test_a_slot_past_two_billion_values(length, device):
    problem = Core(lengths=[length], slots=[2], state_dtype=torch.bfloat16, **JET_2B, device=device)
    storage = torch.empty(2**31 + 2**21, dtype=torch.bfloat16, device=device)
    for i, pool in enumerate(problem.pools):
        strides = (2**30, *pool.stride()[1:])
        far = storage.as_strided((3, *pool.shape[1:]), strides, i * 2**20)
        problem.pools[i] = far.copy_(pool[:3])
    problem.check(problem.run())


@each_model
def test_agreement_with_fla_over_16k_tokens(sizes, device):
    """Its recurrent kernel, which does not autotune. A broken installation fails, not skips."""
    if not find_spec("fla"):
        pytest.skip("needs fla-core")
    fla = import_module("fla.ops.gated_delta_rule")
    problem = DeltaRule(lengths=[16384], **sizes, device=device)
    q, k, v, g, beta = (x[None] for x in problem.inputs)
    g /= 20  # a memory of hundreds of tokens
    [state] = problem.pools
    run = partial(fla.fused_recurrent_gated_delta_rule, use_qk_l2norm_in_kernel=True)
    expected, final = run(
        q, k, v, g=g, beta=beta, initial_state=state[1:2].mT.contiguous(), output_final_state=True
    )
    out = problem.run()
    errors = (
        relative_error(out, expected[0]),
        relative_error(out[-64:], expected[0, -64:]),
        relative_error(state[1], final[0].mT),
    )
    print("from fla (outputs, last outputs, state):", errors)
    assert max(errors) < 1e-2


@needs_hopper
@pytest.mark.parametrize(
    ("kind", "key_dim", "value_dim", "dtype", "state_dtype", "gap"),
    [
        (DeltaRule, 64, 64, torch.bfloat16, torch.float32, 0),
        (DeltaRule, 128, 64, torch.float16, torch.float32, 0),
        (DeltaRule, 72, 128, torch.bfloat16, torch.bfloat16, 3),
        (DeltaRule, 112, 64, torch.bfloat16, torch.float16, 16),
        (Core, 96, 192, torch.bfloat16, torch.float32, 5),
    ],
    ids=str,
)
def test_the_hopper_scan(kind, key_dim, value_dim, dtype, state_dtype, gap, device):
    """Lengths on both sides of a chunk, and of the ring of four."""
    problem = kind(
        lengths=[2, 64, 65, 1, 0, 256, 257, 90, 600],
        slots=[0, 1, 2, 3, 4, 5, 6, -1, 7],
        padding=70,
        key_dim=key_dim,
        value_dim=value_dim,
        dtype=dtype,
        state_dtype=state_dtype,
        gap=gap,
        device=device,
    )
    problem.check(problem.run("hopper"))


@needs_hopper
@pytest.mark.parametrize(
    ("value_dim", "features", "dtype", "gap"),
    [(16, 128, torch.float16, 3), (400, 256, torch.bfloat16, 0), (3072, 512, torch.bfloat16, 16)],
    ids=str,
)
def test_the_hopper_convolution(value_dim, features, dtype, gap, device):
    """Sequences shorter than the window, and tiles that span several."""
    problem = Convolution(
        lengths=[2, 126, 1, 0, 3, 90, 129, 1700],
        slots=[0, 1, 2, 3, 4, -1, 5, 6],
        padding=70,
        value_dim=value_dim,
        features=features,
        dtype=dtype,
        gap=gap,
        device=device,
    )
    problem.check(problem.run("hopper"))
