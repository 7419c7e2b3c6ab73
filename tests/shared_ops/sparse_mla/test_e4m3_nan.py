"""Another writer may leave a NaN byte under a finite scale."""

import pytest
import torch

from shared_ops import read_mla_cache, sparse_mla_attention
from tests.shared_ops.sparse_mla.problems import (
    BF16,
    FP16,
    as_pages,
    assert_matches,
    check,
    exact,
    problem,
    random_rows,
    stored_values,
    with_extra,
)
from tests.support.tensors import Guarded

# One at each place of a word, and in each tile.
CODES, COLUMNS = [0x7F, 0xFF, 0xFF, 0x7F], [0, 129, 258, 387]


def check_nan_bytes(call, backend):
    """Token i also attends to row i, which has one NaN byte. The last token's such row has none."""
    q, kv, kv_format = call["q"], call["kv"], call["kv_format"]
    rows = random_rows(kv.shape[1], q.shape[2], q.dtype, kv_format, q.device)
    rows[range(len(CODES)), COLUMNS] = rows.new_tensor(CODES)
    kv[0] = as_pages(rows, len(rows), kv_format)[0]
    call["indices"].masked_fill_(call["indices"] < len(rows), -1)[:, 1] = torch.arange(len(q))
    for head in range(3):  # read as an infinity, the byte would give a logit of −inf, NaN or +inf
        q[:, head, COLUMNS] = head - 1

    out, max_logits, lse = sparse_mla_attention(**call, backend=backend)
    assert out[:-1].isnan().all()
    assert lse[:-1].isnan().all()
    assert_matches((out[-1], max_logits[-1], lse[-1]), [x[-1] for x in exact(**call)])


@pytest.mark.parametrize("heads", [3, 40])
def test_it_shows_in_its_token_alone(device, backend, heads):
    check_nan_bytes(problem(device, 5, heads, 8, kv_format="fp8_ds_mla"), backend)


def test_it_shows_with_float16_queries(device):
    check_nan_bytes(problem(device, 5, 3, 8, dtype=FP16, kv_format="fp8_ds_mla"), "triton")


def test_it_shows_in_v4s_rows(device, backend):
    call = problem(device, 5, 3, 8, width=512, kv_format="fp8_dsv4")
    call = with_extra(call, pages=20, page_size=2, gap=16)
    call["extra_indices"][:-1] = -1
    check_nan_bytes(call | {"attn_sink": torch.zeros(3, device=device)}, backend)


def test_each_head_of_bfloat16_queries_has_its_own_range(device, backend):
    """`triton` and `ampere` multiply them in float16, for the sake of those bytes."""
    call = problem(device, 1, 3, kv_format="fp8_ds_mla")
    call["q"][0, 0] *= 2.0**100
    call["q"][0, 1] = 0
    call["q"][0, 2, 200] = 2.0**24
    call["kv"][..., 200] = 0
    result = sparse_mla_attention(**call, backend=backend)
    assert_matches([x[:, 1:] for x in result], [x[:, 1:] for x in exact(**call)])
    check(call | {"sm_scale": 2.0**-105}, backend)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize(("kv_format", "width"), [("fp8_ds_mla", 576), ("fp8_dsv4", 512)])
def test_every_byte_is_read_as_itself(device, backend, kv_format, width):
    rows = random_rows(15, width, BF16, kv_format, device)
    rows[:, :256] = torch.arange(256) + torch.arange(15)[:, None]
    kv = Guarded.holding(as_pages(rows, 5, kv_format), gap=16).tensor
    slots, out = torch.arange(15, device=device), Guarded((15, width), BF16, device, gap=16).tensor
    read_mla_cache(kv, slots, out, kv_format=kv_format, backend=backend)
    expected = stored_values(kv, slots, kv_format).float().to(BF16)
    torch.testing.assert_close(out, expected, atol=0, rtol=0, equal_nan=True)
