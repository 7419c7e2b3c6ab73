import pytest
import torch

from shared_ops import apply_rope
from tests.shared_ops.rope.problems import assert_rounded, exact_norm, exact_rope, rope_tables
from tests.support.tensors import Guarded

each_backend = pytest.mark.parametrize("backend", ["reference", "triton"])


@each_backend
@pytest.mark.parametrize(
    ("heads", "dim", "pairs", "dtype", "norm", "inverse", "in_place"),
    [
        (3, 512, 32, torch.bfloat16, "plain", False, True),  # V4's queries
        (1, 512, 32, torch.float32, "weighted", False, False),  # its row
        (5, 128, 32, torch.float16, None, False, False),  # its index queries
        (3, 512, 32, torch.bfloat16, None, True, True),  # its output
        (2, 22, 3, torch.float32, "weighted", True, True),
        (2, 2, 1, torch.float32, None, False, False),
    ],
)
def test_against_float64(device, backend, heads, dim, pairs, dtype, norm, inverse, in_place):
    x = Guarded.holding(torch.randn(7, heads, dim, device=device).to(dtype), gap=2)
    out = x if in_place else Guarded(x.tensor.shape, dtype, device, gap=6)
    positions = torch.tensor([0, 299, 17, 5, 5, -1, 300], device=device)
    x.tensor[5] = torch.nan
    rope, options = rope_tables(300, pairs, device), {"inverse": inverse, "backend": backend}
    expected = x.tensor[:5]
    if norm:
        weight = torch.randn(dim, device=device) if norm == "weighted" else None
        options |= {"norm_eps": 0.1, "norm_weight": weight}
        expected = exact_norm(expected, weight, 0.1)
    expected = exact_rope(expected, positions[:5], rope, inverse)

    assert apply_rope(x.tensor, positions, rope, **options, out=out.tensor) is out.tensor
    assert_rounded(out.tensor[:5], expected)
    assert (out.tensor[5] == 0).all(), "padding gives zeros"
    assert out.tensor[6].isnan().all(), "a position past the tables gives NaN"
    out.assert_intact()


@each_backend
def test_complex_tables_and_strided_inputs(device, backend):
    turns = torch.complex(*rope_tables(9, 4, device))  # as SGLang keeps them
    x, positions = torch.randn(4, 16, 3, device=device).mT, torch.arange(8, device=device)[::2]
    rope = turns.real, turns.imag
    turned = apply_rope(x, positions, rope, backend=backend)
    assert_rounded(turned, exact_rope(x, positions, rope))
    assert_rounded(apply_rope(turned, positions, rope, inverse=True, backend=backend), x.double())


@each_backend
def test_a_norm_that_overflows_gives_nan_and_zeros_stay(device, backend):
    x = torch.tensor([1e30, 0.0], device=device)[:, None, None].repeat(1, 1, 8)
    positions, rope = torch.ones(2, dtype=torch.int32, device=device), rope_tables(2, 2, device)
    out = apply_rope(x, positions, rope, norm_eps=1e-6, backend=backend)
    assert out[0].isnan().all()
    assert (out[1] == 0).all()
    assert apply_rope(x[:0], positions[:0], rope, backend=backend).shape == (0, 1, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 8)}, r"x must have shape \[tokens, heads, dim\]"),
        ({"x": torch.ones(2, 1, 2)}, "at least 4; got 2"),
        ({"x": torch.ones(2, 1, 7)}, "even number of channels"),
        ({"positions": torch.ones(2)}, "positions must be torch.int32"),
        ({"rope": torch.ones(2, 4)}, "rope must be a tuple"),
        ({"rope": (torch.ones(2, 2), torch.ones(3, 2))}, "rope's sin must have shape"),
        ({"rope": (torch.ones(0, 2), torch.ones(0, 2))}, "rope's cos must not be empty"),
        ({"inverse": 1}, "inverse must be True or False"),
        ({"norm_eps": 0}, "norm_eps must be positive"),
        ({"norm_weight": torch.ones(8)}, "norm_weight needs norm_eps"),
        ({"out": torch.ones(2, 1, 8).half()}, "out must be torch.float32"),
    ],
)
def test_bad_input(change, message):
    call = {"x": torch.ones(2, 1, 8), "positions": torch.arange(2), "rope": rope_tables(2, 2)}
    with pytest.raises((ValueError, TypeError), match=message):
        apply_rope(**call | change)
