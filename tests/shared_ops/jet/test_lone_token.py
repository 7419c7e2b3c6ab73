"""The kernels for a batch of one token, against float64."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from shared_ops.jet import project_token
from testbed.cases.jet_formulas import rms_norm
from tests.shared_ops.jet.problems import JET_2B, JET_4B, TOLERANCES, Core
from tests.support.ahead_of_time import compile_launches
from tests.support.tensors import Guarded, capture_graph, no_host_sync, relative_error

BF16 = torch.bfloat16
HOPPER_SIZES = {"heads": 2, "key_dim": 72, "value_dim": 64, "features": 130, "dtype": BF16}


def projection(inputs, outputs, device, dtype=BF16, gated=False, normed=True, added=True, gap=0):
    """The arguments of `project_token`."""

    def random(*shape, scale=1.0):
        return Guarded.holding((torch.randn(shape, device=device) * scale).to(dtype), gap).tensor

    call = {
        "x": random(1, inputs, scale=3),
        "weight": random(outputs * (1 + gated), inputs, scale=inputs**-0.5),
        "norm_weight": random(1, inputs)[0] if normed else None,
        "eps": 0.5,
        "gated": gated,
        "addend": random(1, outputs) if added else None,
        "constant_weights": True,
    }
    if call["x"].is_cuda:
        torch.cuda.synchronize()  # which makes them constant
    return call


def assert_projected(out, x, weight, norm_weight, eps, gated, addend, **_):
    normed = x.double() if norm_weight is None else rms_norm(x.double(), norm_weight.double(), eps)
    expected = F.linear(normed, weight.double())
    if gated:
        gate, up = expected.chunk(2, 1)
        expected = F.silu(gate) * up
    if addend is not None:
        expected += addend
    assert out.dtype == x.dtype
    assert relative_error(out, expected) < TOLERANCES[x.dtype]


@pytest.mark.parametrize(
    ("inputs", "outputs", "options"),
    [
        (1, 1, {"normed": False, "added": False}),
        (700, 7, {"gated": True, "gap": 3}),
        (2100, 5, {"dtype": torch.float16, "added": False, "gap": 16}),
    ],
    ids=str,
)
def test_a_ragged_projection(inputs, outputs, options, backend, device):
    call = projection(inputs, outputs, device, **options)
    assert_projected(project_token(**call, backend=backend), **call)


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_a_projection_of_strided_float32(backend, device):
    call = projection(300, 9, device, torch.float32, gated=True)
    call |= {name: call[name].repeat_interleave(2, 1)[:, ::2] for name in ("x", "addend")}
    assert_projected(project_token(**call, backend=backend), **call)


def project_by_default():
    call = projection(64, 8, "cpu")
    del call["constant_weights"]
    with pytest.raises(ValueError, match="needs constant_weights"):
        project_token(**call, backend="hopper")


def test_weights_are_read_early_only_if_they_are_called_constant():
    assert compile_launches(project_by_default, 90) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 8)}, r"x must have shape \[1, inputs\]"),
        ({"weight": torch.zeros(8, 4).T}, "weight must have stride 1"),
        ({"weight": torch.zeros(3, 8), "gated": True}, "as many up rows as gate rows"),
        ({"norm_weight": torch.zeros(4)}, r"norm_weight must have shape \[8\]"),
        ({"gated": True}, r"addend must have shape \[1, 2\]"),
        ({"eps": 0}, "eps must be positive"),
    ],
)
def test_a_bad_projection_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        project_token(**projection(8, 4, "cpu", torch.float32) | change)


@pytest.mark.parametrize(
    "batch",
    [{}, {"resumes": [False]}, {"slots": [-1]}, {"lengths": [0], "padding": 1}],
    ids=["resumed", "first", "padding", "empty"],
)
def test_a_layers_step(batch, kernels, device):
    problem = Core(**{"lengths": [1]} | batch, **HOPPER_SIZES, gap=3, device=device)
    problem.check(problem.run(kernels))


@pytest.mark.parametrize(("bounds", "slot"), [([1, 1], 1), ([0, 2], 1), ([0, -1], 1), ([0, 1], 3)])
def test_a_bad_step_gives_nan_and_writes_no_state(bounds, slot, kernels, device):
    problem = Core(lengths=[1], **HOPPER_SIZES, gap=3, device=device)
    problem.batch.cu_seqlens.copy_(torch.tensor(bounds))
    problem.batch.state_slots.fill_(slot)
    problem.out.zero_()
    assert problem.run(kernels).isnan().all()
    torch.testing.assert_close(problem.pools, problem.initial, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "hidden", "inner"), [(JET_2B, 1536, 8960), (JET_4B, 2048, 11008)], ids=["2B", "4B"]
)
def test_a_graph_of_whole_layers_equals_their_kernels_one_by_one(sizes, hidden, inner, device):
    """The kernels overlap, so a read before its wait would see an earlier step's values."""
    core = Core(lengths=[1], ages_first=True, **sizes, device=device)
    core.check(core.run())
    first = projection(hidden, core.layout.width, device, added=False)
    rest = [
        projection(core.channels, hidden, device, normed=False),
        projection(hidden, inner, device, gated=True, added=False),
        projection(inner, hidden, device, normed=False),
    ]
    for call in (first, *rest):
        with no_host_sync():
            out = project_token(**call)
        assert_projected(out, **call)

    def run(pause=lambda: None):
        core.reset()
        x = first["x"]
        for _, call in product(range(4), (first, None, *rest)):
            core.inputs = [x]
            x = core.run() if call is None else project_token(**call | {"x": x})
            pause()
        return x

    graph, out = capture_graph(run)
    for _ in range(10):
        first["x"].normal_()
        expected = run(torch.cuda.synchronize)
        graph.replay()
        assert torch.equal(out, expected)
