"""Seeded random shapes, strides and padding, against float64 and within guard bytes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shared_ops import gated_rms_norm
from shared_ops.jet import SequenceBatch
from testbed.cases.jet_formulas import rms_norm
from tests.shared_ops.jet.problems import BACKENDS, KINDS, TOLERANCES
from tests.support.tensors import Guarded, relative_error

each_kind = pytest.mark.parametrize("kind", KINDS)
each_backend = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=pytest.mark.slow)]
)
few = settings(max_examples=12)
DTYPES = st.sampled_from(list(TOLERANCES))
LAYOUTS = st.fixed_dictionaries(
    {
        "heads": st.integers(1, 2),
        "key_dim": st.integers(8, 100),
        "value_dim": st.integers(8, 70),
        "taps": st.integers(1, 5),
        "features": st.integers(1, 70),
        "dtype": DTYPES,
        "index_dtype": st.sampled_from([torch.int32, torch.int64]),
        "gap": st.sampled_from([0, 3, 16]),
        "ages_first": st.booleans(),
    }
)


@st.composite
def batches(draw):
    lengths = draw(st.lists(st.integers(0, 3) | st.integers(4, 140), min_size=1, max_size=4))
    slots = draw(st.permutations([-1, -1, 0, 1, 2, 3, 4]))[: len(lengths)]
    resumes = [draw(st.booleans()) for _ in lengths]
    return {
        "lengths": lengths,
        "slots": slots,
        "resumes": resumes,
        "padding": draw(st.integers(0, 9)),
    }


@each_kind
@each_backend
@few
@given(layout=LAYOUTS, batch=batches(), state_dtype=DTYPES)
def test_any_batch(kind, backend, device, layout, batch, state_dtype):
    torch.manual_seed(0)
    problem = kind(**layout, **batch, state_dtype=state_dtype, device=device)
    problem.check(problem.run(backend))


@each_kind
@each_backend
@few
@given(cuts=st.lists(st.integers(0, 3) | st.integers(0, 80), max_size=3), resumes=st.booleans())
def test_splitting_a_sequence_changes_nothing(kind, backend, device, cuts, resumes):
    torch.manual_seed(0)
    problem = kind(lengths=[80], resumes=[resumes], heads=1, device=device)
    pieces, start = [], 0
    for end in [*sorted(cuts), 80]:
        fields = [0, end - start], problem.slots, [resumes or start > 0]
        problem.batch = SequenceBatch(*(torch.tensor(field, device=device) for field in fields))
        pieces.append(problem.run(backend, slice(start, end)))
        start = end
    problem.check(torch.cat(pieces))


@pytest.mark.parametrize("backend", BACKENDS)
@few
@given(
    shape=st.tuples(st.integers(0, 40), st.integers(1, 3), st.integers(1, 300)),
    dtype=DTYPES,
    gap=st.integers(0, 9),
    transposed=st.booleans(),
)
def test_any_gated_norm(backend, device, shape, dtype, gap, transposed):
    torch.manual_seed(0)
    x = Guarded.holding(torch.randn(shape, device=device).to(dtype), gap).tensor
    gate, weight = torch.randn_like(x), torch.randn(shape[2], device=device)
    if transposed:
        gate = gate.mT.contiguous().mT
    expected = rms_norm(x.double(), weight, 1e-5) * torch.nn.functional.silu(gate.double())
    out = gated_rms_norm(x, gate, weight, backend=backend)
    assert relative_error(out, expected) < TOLERANCES[dtype]
