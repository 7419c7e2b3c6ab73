"""The formats of DeepSeek V4 and GLM-5.3, against pages that are put together byte by byte."""

import math
import struct

import pytest
import torch

from shared_ops import sparse_mla_attention, write_mla_cache
from tests.shared_ops.sparse_mla.problems import BF16, FP16, as_pages, check, problem, stored_values
from tests.support.tensors import Guarded

pytestmark = pytest.mark.parametrize("backend", ["reference", "triton"])

ROW_SIZES = {"fp8_dsv4": 584, "fp8_nope": 528, "fp8_ds_mla": 656, "fp8_ds_mla_pow2": 656}
every_format = pytest.mark.parametrize("kv_format", ROW_SIZES)
E4M3 = {448: 0x7E, -1: 0xB8, 1.5: 0x3C, 2**-9: 0x01}


def written(rows, slots, kv_format, backend, pages=2, page_size=3):
    kv = Guarded((pages, page_size, ROW_SIZES[kv_format]), torch.uint8, rows.device, gap=24)
    slots = torch.tensor(slots, device=rows.device)
    write_mla_cache(rows, None, kv.tensor, slots, kv_format=kv_format, backend=backend)
    kv.assert_intact()
    return kv.tensor


def read(kv, slot, kv_format, backend, dtype=BF16):
    """A token that attends to one row gets that row."""
    q = torch.zeros(1, 1, 512, dtype=dtype, device=kv.device)
    indices = torch.tensor([[slot]], dtype=torch.int32, device=kv.device)
    return sparse_mla_attention(q, kv, indices, 1.0, kv_format=kv_format, backend=backend)[0][0, 0]


def known_page(kv_format):
    """A row's values, and a page of three rows that holds it as the second."""
    page = bytearray(b"\xff" * 3 * ROW_SIZES[kv_format])
    codes = bytes(E4M3.values())
    if kv_format == "fp8_dsv4":
        values = [x * 2.0**power for power in range(-3, 4) for x in [*E4M3] * 16] + [1, -2.5] * 32
        page[576:1152] = codes * 112 + b"\x80\x3f\x20\xc0" * 32
        page[1736:1744] = bytes([124, 125, 126, 127, 128, 129, 130, 0])
    else:
        scales, size = (0.25, 1, 2, 16), ROW_SIZES[kv_format]
        values = [x * scale for scale in scales for x in [*E4M3] * 32]
        page[size : 2 * size] = (codes * 128 + struct.pack("<4f", *scales)).ljust(size, b"\0")
    return torch.tensor(values, dtype=BF16), torch.tensor(page, dtype=torch.uint8).view(3, -1)


@every_format
def test_the_bytes_of_a_page(device, backend, kv_format):
    row, page = (tensor.to(device) for tensor in known_page(kv_format))
    expected = torch.stack([torch.full_like(page, 0xFF), page])
    kv = written(row.expand(4, -1), [-1, 4, 6, 2**32], kv_format, backend)
    assert torch.equal(kv, expected)
    assert torch.equal(read(expected, 4, kv_format, backend), row)


@every_format
@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32])
def test_a_written_row_is_within_half_a_step(device, backend, kv_format, dtype):
    sizes = torch.logspace(-2, 3, 4, device=device)[:, None]
    rows, slots = (torch.randn(4, 512, device=device) * sizes).to(dtype), [5, 0, 3, 2]
    kv = written(rows, slots, kv_format, backend)
    assert torch.equal(kv, written(rows, slots, kv_format, "reference"))
    values = stored_values(kv, torch.tensor(slots, device=device), kv_format)[:, :512]
    rows = rows.double()
    # Of e4m3's three mantissa bits, or of its subnormals under a scale rounded up.
    half_step = torch.maximum(rows.abs() / 16, rows.abs().amax(1, keepdim=True) / 448 / 512)
    assert ((values - rows).abs() <= half_step).all()


def test_a_v4_scale_is_the_least_power_of_two_that_fits(device, backend):
    rows = torch.zeros(1, 512, device=device)
    rows[0, :448:64] = torch.tensor([448, -448.0001, 224, 225, 0, 1e-5, 3e38], device=device)
    kv = written(rows, [0], "fp8_dsv4", backend, 1, 1)
    assert kv[0, 0, 576:].tolist() == [127, 128, 126, 127, 105, 105, 247, 0]


def test_pow2_rows_have_vllms_scales_and_are_read_as_fp8_ds_mla(device, backend):
    rows = torch.zeros(1, 576, dtype=BF16, device=device)
    rows[0, ::128] = torch.tensor([448, -480, 0.03125, 0.0625, 7], device=device)
    kv, slots = torch.ones(1, 1, 656, dtype=torch.uint8, device=device), rows[:, 1].long()
    write_mla_cache(*rows.split(512, 1), kv, slots, kv_format="fp8_ds_mla_pow2", backend=backend)
    assert kv[0, 0, 512:528].view(torch.float32).tolist() == [1, 2, 2**-13, 2**-12]
    assert torch.equal(stored_values(kv, slots, "fp8_ds_mla"), rows.double())


@every_format
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_shows_as_nan(device, backend, kv_format, value):
    rows = torch.randn(1, 512, device=device)
    rows[0, 130] = value
    assert read(written(rows, [4], kv_format, backend), 4, kv_format, backend).isnan().all()


def test_every_finite_v4_byte_decodes_exactly(device, backend):
    row = torch.zeros(1, 584, dtype=torch.uint8, device=device)
    row[0, :448] = torch.arange(448, device=device).to(torch.uint8)
    row[row & 0x7F == 0x7F] = 0
    row[0, 576:583] = torch.tensor([127, 105, 140, 20, 230, 126, 128], device=device)
    kv = as_pages(row, 1, "fp8_dsv4")
    expected = stored_values(kv, torch.zeros(1, dtype=torch.long, device=device), "fp8_dsv4")
    assert torch.equal(read(kv, 0, "fp8_dsv4", backend).double(), expected[0])


def test_a_v4_value_beyond_float16_does_not_drop_its_row(device, backend):
    rows = torch.ones(2, 512, device=device)
    rows[1, 0] = -1e5
    kv = written(rows, [0, 1], "fp8_dsv4", backend)
    q = torch.full((1, 1, 512), 1e-6, dtype=FP16, device=device)
    indices = torch.tensor([[0, 1]], dtype=torch.int32, device=device)
    out, _, _ = sparse_mla_attention(q, kv, indices, 1.0, kv_format="fp8_dsv4", backend=backend)
    assert out[0, 0, 0].isnan() or out[0, 0, 0] < -4e4


@pytest.mark.parametrize("kv_format", ["fp8_dsv4", "fp8_nope"])
@pytest.mark.parametrize(("dtype", "page_size", "gap"), [(BF16, 1, 0), (FP16, 7, 8)])
def test_attention_matches_float64(device, backend, kv_format, dtype, page_size, gap):
    paging = {"page_size": page_size, "gap": gap}
    check(
        problem(device, 1, 19, 30, width=512, dtype=dtype, kv_format=kv_format, **paging), backend
    )


@pytest.mark.parametrize("kv_format", ["fp8_dsv4", "fp8_nope"])
def test_a_separate_rope_is_refused(device, backend, kv_format):
    kv = torch.zeros(1, 1, ROW_SIZES[kv_format], dtype=torch.uint8, device=device)
    rows, slots = torch.ones(1, 576, device=device), torch.zeros(1, device=device).long()
    with pytest.raises(ValueError, match="holds 512 values a row, not 576"):
        write_mla_cache(*rows.split(512, 1), kv, slots, kv_format=kv_format, backend=backend)
    assert not kv.any()
