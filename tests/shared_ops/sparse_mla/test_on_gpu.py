"""What only a GPU shows: full sizes, offsets past 2³¹, CUDA graphs and races."""

import pytest
import torch

from shared_ops import positions_to_slots, sparse_mla_attention, write_mla_cache
from tests.shared_ops.sparse_mla.problems import (
    BF16,
    as_pages,
    assert_matches,
    check,
    exact,
    problem,
    random_rows,
    stored_values,
    with_extra,
)
from tests.support.tensors import capture_graph, no_host_sync

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["triton", "ampere", "hopper"], indirect=True),
]


@pytest.mark.parametrize("heads", [8, 16, 32, 64, 128])
@pytest.mark.parametrize("tokens", [1, 17, 300])
def test_serving_sizes_are_right_and_repeatable(device, backend, kv_format, heads, tokens):
    call = problem(device, tokens, heads, 2048, kv_format=kv_format, pages=512, invalid=0.02)
    call["indices"][1::3, 700:] = -1
    first = check(call, backend)
    for _ in range(5):
        assert all(map(torch.equal, sparse_mla_attention(**call, backend=backend), first))


@pytest.mark.parametrize(("heads", "width"), [(5, 576), (16, 512), (70, 576)])
def test_thousands_of_tokens_of_every_length(device, backend, heads, width):
    """On Hopper two blocks then share a multiprocessor, or a program takes several tokens."""
    call = problem(device, 2000, heads, 333, width=width, pages=512, invalid=0.02)
    call["topk_length"] = torch.arange(2000, dtype=torch.int32, device=device) % 340
    first = check(call, backend)
    for _ in range(20):
        assert all(map(torch.equal, sparse_mla_attention(**call, backend=backend), first))


@pytest.mark.parametrize(
    ("kv_format", "heads"),
    [
        ("fp8_dsv4", 8),
        ("fp8_dsv4", 32),
        ("fp8_dsv4", 70),
        ("fp8_nope", 8),
        ("fp8_nope", 70),
        ("plain", 8),
        ("plain", 70),
    ],
)
def test_two_caches_of_every_length(device, backend, kv_format, heads):
    for tokens, extra_topk in ((1, 2300), (17, 2300), (300, 512), (1200, 200)):
        call = problem(device, tokens, heads, 130, width=512, kv_format=kv_format, pages=64)
        call = with_extra(call, extra_topk, pages=2048, page_size=2, gap=16)
        call["attn_sink"] = torch.randn(heads, device=device)
        for name, most in (("topk_length", 130), ("extra_topk_length", extra_topk)):
            call[name] = torch.randint(-most // 3, most * 2, (tokens,), device=device).int()
        first = check(call, backend)
        for _ in range(5):
            assert all(map(torch.equal, sparse_mla_attention(**call, backend=backend), first))


def test_every_v4_byte_decodes_exactly_at_any_scale(device, backend):
    """A token that attends to one row gets that row. The last scale stands for NaN."""
    rows = random_rows(256, 512, BF16, "fp8_dsv4", device)
    codes = torch.arange(448, device=device).to(torch.uint8)
    rows[:, :448] = codes.masked_fill(codes & 0x7F == 0x7F, 0)
    exponents = 20 + (torch.arange(256)[:, None] + 31 * torch.arange(7)) % 211
    rows[:, 576:583] = exponents.to(device)
    rows[-1, 579] = 0xFF
    kv, slots = as_pages(rows, 16, "fp8_dsv4"), torch.arange(256, device=device)
    q = torch.zeros(256, 1, 512, dtype=BF16, device=device)
    out, _, _ = sparse_mla_attention(
        q, kv, slots[:, None].int(), 1.0, kv_format="fp8_dsv4", backend=backend
    )
    expected = stored_values(kv.cpu(), slots[:-1].cpu(), "fp8_dsv4")  # a GPU's 2ⁿ may be inexact
    assert torch.equal(out[:-1, 0].cpu().double(), expected)
    assert out[-1].isnan().all()


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("columns", [(0, 1), (0, 64)], ids=["together", "in two splits"])
def test_tokens_with_two_slots_keep_the_tolerance(device, backend, kv_format, heads, columns):
    """Nothing averages their rounding errors out: a second one in bfloat16 fails 1 in 100."""
    for _ in range(20):
        call = problem(device, 60, heads, 128, kv_format=kv_format, pages=32, invalid=0)
        call["indices"][:, [column for column in range(128) if column not in columns]] = -1
        check(call, backend)


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.xdist_group("gigabytes")
def test_a_slot_past_two_billion_values(device, backend, kv_format, heads):
    slot, fp8 = 3_728_271, kv_format != "plain"
    shape = (slot // 64 + 1, 64, 656 if fp8 else 576)
    kv = torch.empty(shape, dtype=torch.uint8 if fp8 else BF16, device=device)
    row = torch.randn(1, 576, dtype=BF16, device=device)
    slots = torch.tensor([slot], dtype=torch.int32, device=device)
    write_mla_cache(row[:, :512], row[:, 512:], kv, slots, kv_format=kv_format)
    call = problem(device, 1, heads, kv_format=kv_format) | {"kv": kv, "indices": slots[None]}
    out, _, _ = check(call, backend)
    torch.testing.assert_close(out[0, :1], row[:, :512], atol=1e-2, rtol=0.07)


@pytest.mark.xdist_group("gigabytes")
def test_queries_past_two_billion_values(device, backend):
    call = problem(device, 1, 128, 64)
    q = torch.zeros(29200, 128, 576, dtype=BF16, device=device)
    q[-1] = call["q"][0]
    many = call | {"q": q, "indices": call["indices"].expand(len(q), -1)}
    result = sparse_mla_attention(**many, backend=backend)
    assert_matches([tensor[-1:] for tensor in result], exact(**call))


@pytest.mark.parametrize("heads", [16, 64])
def test_a_decode_step_replays_in_a_cuda_graph(device, backend, kv_format, heads):
    call = problem(device, 4, heads, 512, kv_format=kv_format, pages=4, invalid=0)
    rows = torch.randn(4, 576, dtype=BF16, device=device)
    table = torch.tensor([[3, 1, 0, 2]], dtype=torch.int32, device=device)
    requests, new_slots = torch.zeros(4, dtype=torch.int32, device=device), table[0] * 16
    positions = call["indices"].clone()

    def step():
        write_mla_cache(rows[:, :512], rows[:, 512:], call["kv"], new_slots, kv_format=kv_format)
        positions_to_slots(positions, table, requests, 16, out=call["indices"])
        return sparse_mla_attention(**call, backend=backend)

    graph, result = capture_graph(step)
    with no_host_sync():
        step()
    for tensor in (call["q"], rows):
        tensor.normal_()
    positions.random_(-9, 64)
    graph.replay()
    assert_matches(result, exact(**call))
