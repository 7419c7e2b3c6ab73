"""A new format is one file and one entry in the table."""

from dataclasses import replace

import pytest
import torch

from shared_ops import sparse_mla_attention, write_mla_cache
from shared_ops.formats import FORMATS
from shared_ops.runtime import devices
from tests.shared_ops.formats.toy_int8 import TOY_INT8
from tests.shared_ops.sparse_mla.problems import assert_matches, exact, problem
from tests.support.ahead_of_time import GPUS
from tests.support.tensors import Guarded

PAGES, PAGE_SIZE = 3, 5


@pytest.fixture(autouse=True)
def _listed(monkeypatch):
    monkeypatch.setitem(FORMATS, TOY_INT8.name, TOY_INT8)


def written(rows, backend):
    kv = Guarded((PAGES, PAGE_SIZE, TOY_INT8.row_size), torch.int8, rows.device)
    slots = torch.arange(len(rows), device=rows.device)
    write_mla_cache(
        rows[:, :512], rows[:, 512:], kv.tensor, slots, kv_format="toy_int8", backend=backend
    )
    kv.assert_intact()
    return kv.tensor


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["split", "unsplit"])
def test_it_is_written_and_read(device, backend, batch_invariant):
    # The format holds these exactly: each group of 64 has a scale of its own, and reaches 64.
    codes = torch.randint(-64, 65, (PAGES * PAGE_SIZE, 9, 64), device=device)
    codes[..., 0] = 64
    scales = 2.0 ** torch.randint(-8, -4, (PAGES * PAGE_SIZE, 9, 1), device=device)
    rows = (codes * scales).flatten(1).bfloat16()
    kv = written(rows, backend)
    assert torch.equal(kv.flatten(1)[0, :576], codes[0].flatten().to(torch.int8))

    call = problem(device, 1, 4, 70, pages=PAGES, page_size=PAGE_SIZE)
    expected = exact(**call | {"kv": rows.view(PAGES, PAGE_SIZE, -1)})
    call |= {"kv": kv, "kv_format": "toy_int8", "batch_invariant": batch_invariant}
    assert_matches(sparse_mla_attention(**call, backend=backend), expected)


def test_a_backend_that_does_not_know_it_says_so(monkeypatch):
    rows = torch.randn(PAGES * PAGE_SIZE, 576).bfloat16()
    call = problem("cpu") | {"kv": written(rows, "reference"), "kv_format": "toy_int8"}
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(devices, "_probe", lambda device: GPUS[90])
    monkeypatch.setattr(devices, "_runs_triton", lambda device: True)
    with pytest.raises(ValueError, match=r"'hopper' cannot run .* not know kv_format 'toy_int8'"):
        sparse_mla_attention(**call, backend="hopper")

    monkeypatch.setitem(FORMATS, "toy_int8", replace(TOY_INT8, device_code=None))
    with pytest.raises(ValueError, match=r"'triton' cannot run .* not know kv_format 'toy_int8'"):
        sparse_mla_attention(**call, backend="triton")
    with pytest.raises(ValueError, match=r"'triton' cannot run .* not know kv_format 'toy_int8'"):
        written(rows, "triton")


def test_a_page_that_keeps_its_scales_apart_must_be_contiguous():
    kv = torch.zeros(PAGE_SIZE, PAGES, TOY_INT8.row_size, dtype=torch.int8).transpose(0, 1)
    with pytest.raises(ValueError, match="kv must have contiguous pages"):
        sparse_mla_attention(**problem("cpu") | {"kv": kv, "kv_format": "toy_int8"})
