"""What only a GPU shows: full sizes, offsets past 2³¹, CUDA graphs and races."""

import pytest
import torch

from shared_ops import positions_to_slots, sparse_mla_attention, write_mla_cache
from tests.shared_ops.sparse_mla.problems import BF16, assert_matches, check, exact, problem
from tests.support.tensors import capture_graph, no_host_sync

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True),
]


@pytest.mark.parametrize("heads", [8, 16, 32, 64, 128])
@pytest.mark.parametrize("tokens", [1, 17, 300])
def test_serving_sizes_are_right_and_repeatable(device, backend, kv_format, heads, tokens):
    call = problem(device, tokens, heads, 2048, kv_format=kv_format, pages=512, invalid=0.02)
    call["indices"][1::3, 700:] = -1
    first = check(call, backend)
    for _ in range(5):
        assert all(map(torch.equal, sparse_mla_attention(**call, backend=backend), first))


@pytest.mark.parametrize(("heads", "width"), [(5, 576), (16, 512)])
def test_thousands_of_tokens_of_every_length(device, backend, heads, width):
    """On Hopper two blocks then share a multiprocessor, and their warps drift apart."""
    call = problem(device, 2000, heads, 333, width=width, pages=512, invalid=0.02)
    call["topk_length"] = torch.arange(2000, dtype=torch.int32, device=device) % 340
    first = check(call, backend)
    for _ in range(20):
        assert all(map(torch.equal, sparse_mla_attention(**call, backend=backend), first))


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("columns", [(0, 1), (0, 64)], ids=["together", "in two splits"])
def test_tokens_with_two_slots_keep_the_tolerance(device, backend, kv_format, heads, columns):
    """Nothing averages their rounding errors out: a second one in bfloat16 fails 1 in 100."""
    for _ in range(20):
        call = problem(device, 60, heads, 128, kv_format=kv_format, pages=32, invalid=0)
        call["indices"][:, [column for column in range(128) if column not in columns]] = -1
        check(call, backend)


@pytest.mark.parametrize("heads", [8, 64])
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
