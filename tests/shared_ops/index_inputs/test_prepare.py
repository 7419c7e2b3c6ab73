"""The indexer's fused glue, against its steps in float64."""

import pytest
import torch
from torch.nn.functional import layer_norm

from shared_ops import index_cache_views, prepare_index_inputs
from testbed.cases.sparse_mla_reference import butterfly

each_backend = pytest.mark.parametrize("backend", ["reference", "triton"])
EPS, PAGE = 1e-6, 4


def problem(device, tokens=5, heads=7, dim=128, pairs=32, dtype=torch.float32):
    """The key and the weights are views of one product, and the tables of one cache."""
    with torch.device(device):
        k, weights = (torch.randn(tokens, dim + heads) * 3 + 1).to(dtype).split([dim, heads], 1)
        angles = torch.rand(50, pairs) * 6
        return {
            "q": torch.randn(tokens, heads + 1, dim).to(dtype)[:, 1:],
            "k": k,
            "weights": weights,
            "positions": torch.randint(50, (tokens,)),
            "rope": torch.cat([angles.cos(), angles.sin()], 1).chunk(2, 1),
            "norm": (torch.randn(dim), torch.randn(dim)),
            "cache": torch.zeros(6, PAGE, dim + 4, dtype=torch.uint8),
            "slots": torch.randperm(6 * PAGE)[:tokens],
            "norm_eps": EPS,
            "interleaved": False,
        }


def turned(x, call):
    cos, sin = (table[call["positions"], None].double() for table in call["rope"])
    pairs = cos.shape[-1]
    first = torch.arange(pairs) * (2 if call["interleaved"] else 1)
    second = first + (1 if call["interleaved"] else pairs)
    product = torch.complex(x[..., first], x[..., second]) * torch.complex(cos, sin)
    x[..., first], x[..., second] = product.real, product.imag
    return butterfly(x) if call.get("hadamard") else x


def stored_keys(call):
    return [part.float().flatten(0, 1)[call["slots"]] for part in index_cache_views(call["cache"])]


def assert_nearest(values, exact, slack):
    """Each is the nearest e4m3 value, but for an earlier rounding at a tie."""
    nearest = exact.float().to(torch.float8_e4m3fn).double()
    assert ((values.double() - exact).abs() <= (nearest - exact).abs() + slack).all()


def assert_prepares(call, backend=None):
    values, scales = prepare_index_inputs(**call, backend=backend)
    q = turned(call["q"].double(), call)
    steps = torch.exp2(torch.log2(q.abs().amax(-1) / 448).ceil())
    assert torch.equal(scales, (steps * call["weights"]).float())
    assert_nearest(values, q / steps[..., None], 1e-3)

    k, norm = call["k"], (part.double() for part in call["norm"])
    key = turned(layer_norm(k.double(), k.shape[1:], *norm, EPS)[:, None], call)[:, 0]
    values, scales = stored_keys(call)
    steps = torch.exp2(torch.log2(key.to(k.dtype).double().abs().amax(-1) / 448).ceil())
    assert torch.equal(scales, steps.float())
    exact = key / steps[:, None]
    assert_nearest(values, exact, 1e-3 + torch.finfo(k.dtype).eps * exact.abs())


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("hadamard", [False, True])
def test_it_is_the_norm_the_rope_and_the_rounding(device, backend, dtype, interleaved, hadamard):
    options = {"interleaved": interleaved, "hadamard": hadamard}
    assert_prepares(problem(device, tokens=19, dtype=dtype) | options, backend)


@each_backend
@pytest.mark.parametrize("sizes", [(1, 1, 128, 64), (3, 64, 96, 12), (0, 4, 128, 32)])
def test_other_sizes(device, backend, sizes):
    assert_prepares(problem(device, *sizes), backend)


@each_backend
def test_what_has_no_answer_is_nan_and_spoils_no_neighbour(device, backend):
    call = problem(device)
    call["positions"][:2] = torch.tensor([-1, 50])
    call["k"][2] *= 1e30
    call["q"][3, 1, 100] = torch.inf
    _, scales = prepare_index_inputs(**call, backend=backend)
    assert stored_keys(call)[1].isnan().tolist() == [True, True, True, False, False]
    assert scales.isnan().sum(1).tolist() == [7, 7, 0, 1, 0]


@each_backend
def test_a_slot_outside_the_cache_is_skipped(device, backend):
    call = problem(device, tokens=3)
    call["slots"] = torch.tensor([-1, 7, 6 * PAGE], device=device)
    prepare_index_inputs(**call, backend=backend)
    assert index_cache_views(call["cache"])[1].flatten().nonzero().tolist() == [[7]]


def test_it_traces_without_a_graph_break(device):
    call = problem(device)
    traced = torch.compile(prepare_index_inputs, fullgraph=True, backend="aot_eager")
    for found, expected in zip(traced(**call), prepare_index_inputs(**call), strict=True):
        assert torch.equal(found.float(), expected.float())


@pytest.mark.parametrize(
    ("sizes", "change", "message"),
    [
        ({"pairs": 65}, {}, "rope turns 65 pairs"),
        ({"dim": 96}, {"hadamard": True}, "hadamard needs a dim that is a power of two"),
        ({}, {"norm": (torch.ones(128), torch.ones(64))}, "norm's bias must have shape"),
        ({}, {"k": torch.ones(4, 128)}, "k must have shape"),
        ({}, {"slots": torch.arange(4)}, "slots must have shape"),
        ({"dim": 96}, {"cache": torch.zeros(1, 4, 132).byte()}, "cache must have shape"),
        ({}, {"norm_eps": 0}, "norm_eps must be positive"),
    ],
)
def test_bad_arguments_are_named(sizes, change, message):
    with pytest.raises(ValueError, match=message):
        prepare_index_inputs(**problem("cpu", **sizes) | change)
