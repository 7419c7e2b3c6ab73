"""Decoding rows out of the cache."""

import pytest
import torch

from shared_ops import read_mla_cache, write_mla_cache
from tests.shared_ops.sparse_mla.problems import BF16, FP16, as_pages, random_rows, stored_values
from tests.support.tensors import Guarded

both_backends = pytest.mark.parametrize("backend", ["reference", "triton"])


@both_backends
@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32])
@pytest.mark.parametrize(
    ("kv_format", "width"),
    [
        ("plain", 576),
        ("fp8_ds_mla", 576),
        ("fp8_ds_mla", 512),
        ("fp8_nope", 512),
        ("fp8_dsv4", 512),
    ],
)
def test_a_row_is_its_stored_values_rounded(device, backend, dtype, kv_format, width):
    pages = as_pages(random_rows(15, width, dtype, kv_format, device), 5, kv_format)
    kv, slots = Guarded.holding(pages, gap=16).tensor, torch.randint(15, (37,), device=device)
    expected = stored_values(kv, slots, kv_format)[:, :width].float().to(dtype)
    slots[:3], expected[:3] = torch.tensor([-1, 15, 2**32]), 0
    out = Guarded((37, width), dtype, device, gap=16)
    read_mla_cache(kv, slots, out.tensor, kv_format=kv_format, backend=backend)
    out.assert_intact()
    assert torch.equal(out.tensor, expected)


@both_backends
def test_a_value_beyond_float16_is_nan(device, backend):
    kv = torch.zeros(1, 1, 656, dtype=torch.uint8, device=device)
    row, slots = torch.zeros(1, 576, device=device), torch.zeros(1, device=device).int()
    row[0, [3, 520]] = -1e5
    write_mla_cache(*row.split(512, 1), kv, slots, kv_format="fp8_ds_mla")
    out = row.half()
    read_mla_cache(kv, slots, out, kv_format="fp8_ds_mla", backend=backend)
    assert torch.equal(out.isnan(), row != 0)


def test_an_empty_cache_gives_zeros(device):
    out = torch.ones(2, 512, device=device)
    read_mla_cache(out.new_ones(0, 4, 512), torch.arange(2, device=device), out)
    assert not out.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out": torch.zeros(3, 512)}, "kv must have shape"),
        ({"out": torch.zeros(576, 3).T}, "out must have stride 1"),
        ({"slots": torch.arange(4)}, "slots must have shape"),
        ({"kv_format": "fp8_nope"}, "kv must be torch.uint8"),
    ],
)
def test_a_bad_call_is_named(change, message):
    call = {"kv": torch.ones(2, 4, 576), "slots": torch.arange(3), "out": torch.zeros(3, 576)}
    call |= change
    with pytest.raises((TypeError, ValueError), match=message):
        read_mla_cache(**call)
    assert not call["out"].any()
