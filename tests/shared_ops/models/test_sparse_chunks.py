"""Prefill chunks whose fp8 rows are decoded once."""

from functools import partial

import pytest
import torch

from shared_ops import positions_to_slots, read_mla_cache, sparse_mla_attention, write_mla_cache
from shared_ops.models.sparse import chunks
from shared_ops.models.sparse.chunks import Chunk, attend_in_parts, long_chunks, worth_decoding
from shared_ops.models.sparse.layer import LatentAttention, TokenMap
from tests.shared_ops.sparse_mla.problems import BF16, exact
from tests.support.tensors import capture_graph, no_host_sync

PAGE, KEYS, SCALE = 4, 14, 576**-0.5
# Requests 1 and 2 share a page. Request 2 has 8 keys, and the end of its row is stale.
TABLE = [[9, 0, 0, 0], [3, 7, 1, 5], [3, 2, -1, 99], [6, 4, 0, 0]]


def batch(device, token_counts, kv_format):
    """The arguments of `attend_in_parts`. Page 8, which no request holds, is NaN."""
    cache = torch.zeros(10, PAGE, 656, dtype=torch.uint8, device=device)
    rows = torch.randn(40, 576, dtype=BF16, device=device)
    rows[32:36] = torch.nan
    slots = torch.arange(40, device=device)
    write_mla_cache(*rows.split(512, 1), cache, slots, kv_format=kv_format)
    table = torch.tensor(TABLE, dtype=torch.int32, device=device)
    requests = torch.tensor(token_counts, device=device)
    requests = torch.arange(4, device=device).repeat_interleave(requests)
    keys = torch.tensor([4, KEYS, 8, 8], device=device)[requests, None]
    positions = (torch.rand(len(requests), 12, device=device) * keys).int()
    positions[:, 5] = -1
    return {
        "q": torch.randn(len(requests), 2, 576, dtype=BF16, device=device),
        "cache": cache,
        "selected": positions_to_slots(positions, table, requests, PAGE),
        "lengths": torch.randint(1, 13, (len(requests),), dtype=torch.int32, device=device),
        "scale": SCALE,
        "d_v": 512,
        "kv_format": kv_format,
        "chunks": long_chunks(token_counts, table, PAGE, KEYS),
    }


def assert_attended(out, call):
    operands = call["q"], call["cache"], call["selected"], SCALE, 512, call["lengths"]
    expected, _, _ = exact(*operands, kv_format=call["kv_format"])
    torch.testing.assert_close(out.double(), expected, atol=1e-2, rtol=1e-2)


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "MIN_TOKENS", 2)


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("kv_format", ["fp8_ds_mla", "fp8_ds_mla_pow2"])
def test_a_mixed_batch_matches_float64(device, monkeypatch, backend, kv_format):
    calls = []

    def attention(q, *args, **kwargs):
        calls.append((len(q), kwargs["kv_format"]))
        sparse_mla_attention(q, *args, **kwargs, backend=backend)

    monkeypatch.setattr(chunks, "sparse_mla_attention", attention)
    for operator in (read_mla_cache, positions_to_slots):
        monkeypatch.setattr(chunks, operator.__name__, partial(operator, backend=backend))
    call = batch(device, [1, 3, 2, 1], kv_format)
    assert_attended(attend_in_parts(**call), call)
    assert calls == [(1, kv_format), (3, "plain"), (2, "plain"), (1, kv_format)]


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_layer_decodes_a_long_chunk_unless_it_is_batch_invariant(device, batch_invariant):
    """Decoded rows show by the NaN that a slot of another request gives."""
    call = batch(device, [1, 1024, 0, 0], "fp8_ds_mla")
    call["selected"][7, 0] = 9 * PAGE
    out = LatentAttention(512, "fp8_ds_mla", batch_invariant).attend(
        *(call["q"], call["cache"], call["selected"]),
        *(TokenMap(None, None, call["lengths"], KEYS), SCALE, call["chunks"]),
    )
    assert out.isnan().flatten(1).any(1).nonzero().tolist() == ([] if batch_invariant else [[7]])


@pytest.mark.parametrize(
    ("tokens", "keys", "topk", "decoded"),
    [
        (1024, 1024, 2048, True),
        (1023, 1023, 2048, False),
        (1024, 131_072, 2048, True),
        (1024, 131_073, 2048, False),  # a row would serve under 16 tokens
        (8192, 233_016, 2048, True),
        (8192, 233_017, 2048, False),  # past 256 MiB
    ],
)
def test_only_chunks_that_gain_and_fit_are_decoded(tokens, keys, topk, decoded):
    found = long_chunks([1, tokens], torch.zeros(2, 4096, dtype=torch.int32), 64, keys)
    chosen = worth_decoding(found, torch.empty(0, 16, 576, dtype=BF16), topk)
    assert [(x.tokens, len(x.slots)) for x in chosen] == [(slice(1, 1 + tokens), keys)] * decoded


@pytest.mark.gpu
def test_a_long_chunk_makes_no_sync(device):
    call = batch(device, [1, 1100, 2, 1], "fp8_ds_mla_pow2")
    for _ in range(3):  # the last repeats recorded calls
        with no_host_sync():
            out = attend_in_parts(**call)
    assert_attended(out, call)


@pytest.mark.gpu
def test_a_cuda_graph_holds_no_chunk(device):
    q = torch.empty(0, 16, 576, dtype=BF16, device=device)
    found = [Chunk(slice(0, 1024), torch.arange(1024, device=device))]
    assert worth_decoding(found, q, 2048)
    _, (captured, _) = capture_graph(lambda: (worth_decoding(found, q, 2048), q.new_zeros(1)))
    assert not captured
