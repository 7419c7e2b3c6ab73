"""Gathers that neighbouring tokens share."""

import math
from functools import cache

import pytest
import torch

from shared_ops import sparse_mla_attention
from shared_ops.runtime.devices import gpu_of
from shared_ops.sparse_mla import ampere, sharing, tuning
from tests.shared_ops.sparse_mla.problems import (
    FP16,
    assert_matches,
    check,
    exact,
    neighbours,
    problem,
    share_with_a_union,
    sharing_any_batch,
)
from tests.support.memory import scratch_bytes
from tests.support.tensors import capture_graph, no_host_sync

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize(
        ("backend", "heads", "stages"),
        [("ampere", 8, 3), ("ampere", 16, 3), ("ampere", 7, 2), ("hopper", 16, None)],
        indirect=["backend"],
    ),
]


@pytest.fixture(autouse=True)
def _shared_memory_for(stages, device, monkeypatch):
    """Groups of four tokens, or at 16 heads on `ampere` pairs, which need a third stage."""
    gpu = gpu_of(device)
    if stages == 3 and tuning.ampere_tiling(gpu, 32).stages < 3:
        pytest.skip("needs the shared memory of sm80 or sm90")
    if stages == 2:
        monkeypatch.setattr(ampere, "gpu_of", lambda _: gpu._replace(shared_memory=101_376))
        monkeypatch.setattr(ampere, "_plans", cache(ampere._plans.__wrapped__))


@pytest.fixture
def unions():
    with sharing_any_batch() as lengths:
        yield lengths


@pytest.mark.parametrize("options", [{}, {"width": 512, "dtype": FP16, "gap": 16}])
def test_ragged_groups_with_sinks(device, backend, unions, monkeypatch, heads, options):
    monkeypatch.setattr(sharing, "MOST_UNION_BYTES", 100_000)
    if options:  # not a power of two, and on Hopper a group of eight
        heads = 5 if backend == "hopper" else heads - 3
    call = neighbours(device, 203, heads, 333, invalid=0.03, **options)
    lengths = 401 - 2 * torch.arange(203, dtype=torch.int32, device=device)
    call |= {"topk_length": lengths, "attn_sink": 3 * torch.randn(heads, device=device)}
    call["indices"][[9, *range(16, 24)]] = -1
    call["indices"][24:26, :2] = 7  # a repeat
    first = check(call, backend, gap=0)
    assert 0.5 < share_with_a_union(unions) < 1
    for _ in range(10):
        assert all(map(torch.equal, sparse_mla_attention(**call, backend=backend), first))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_neighbours_bad_row_does_not_leak(device, backend, heads, unions, value):
    call = neighbours(device, 16, heads, 200, invalid=0)
    call["q"][..., 400] = 1
    call["kv"][0, 0, 400] = value
    call["indices"].masked_fill_(call["indices"] == 0, -1)[5, 150] = 0
    result = sparse_mla_attention(**call, backend=backend)
    assert share_with_a_union(unions) == 1
    others = torch.arange(16, device=device) != 5
    assert_matches([x[others] for x in result], [x[others] for x in exact(**call)])
    assert not result[0][5, :, 400].isfinite().any()


def test_a_union_that_grows_too_long_is_dropped(device, backend, heads, unions):
    call = neighbours(device, 40, heads, 400, invalid=0)
    call["indices"][:4] = torch.arange(1600, device=device).view(4, 400)
    check(call, backend, gap=0)
    assert 0.8 < share_with_a_union(unions) < 1


def test_the_tokens_of_a_nearly_idle_wave_run_alone(device, backend, heads, unions):
    wave = gpu_of(device).multiprocessors
    check(neighbours(device, 4 * wave + 9, heads, 200, invalid=0), backend, gap=0)
    assert sum(map(len, unions)) in (wave, 2 * wave)
    assert share_with_a_union(unions) == 1


def test_strangers_get_no_union(device, backend, heads, unions):
    call = problem(device, 24, heads, 200, pages=2000)
    check(call, backend, gap=0)
    assert share_with_a_union(unions) == 0


def test_what_cannot_share_does_not(device, backend, heads, unions):
    call = neighbours(device, 16, heads, 200)
    check(call, backend, batch_invariant=True, gap=0)
    check(call | {"q": call["q"].transpose(0, 1).contiguous().transpose(0, 1)}, backend, gap=0)
    check(call, backend, gap=16)
    assert not any(map(len, unions))


def test_a_graph_decides_anew_in_each_replay(device, backend, heads, unions):
    call = neighbours(device, 40, heads, 200, invalid=0)
    graph, result = capture_graph(lambda: sparse_mla_attention(**call, backend=backend))
    with no_host_sync():
        sparse_mla_attention(**call, backend=backend)
    call["indices"][10:30].random_(-9, 1600)
    graph.replay()
    assert_matches(result, exact(**call))


def test_a_long_batch_has_bounded_scratch(device, backend, heads):
    """So many rows that some find no place in the hash table, too."""
    some = neighbours(device, 24, heads, 2048, invalid=0)
    times = 4 * gpu_of(device).multiprocessors  # whole waves, so that no token is left alone
    call = some | {"q": some["q"].repeat(times, 1, 1), "indices": some["indices"].repeat(times, 1)}
    scratch, result = scratch_bytes(lambda: sparse_mla_attention(**call, backend=backend))
    assert sharing.MOST_UNION_BYTES / 2 < scratch < 1.1 * sharing.MOST_UNION_BYTES
    assert_matches([x[-24:] for x in result], exact(**some))
    assert all(torch.equal(x[:-24], x[24:]) for x in result)
