"""Ranks that share a batch's tokens, or its keys, select and attend as one rank does."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from shared_ops import (
    positions_to_slots,
    quantize_index_queries,
    write_index_cache,
    write_mla_cache,
)
from shared_ops.models.sparse import layer, ranks
from shared_ops.models.sparse.layer import LatentAttention, TokenMap

TOKENS, TOPK, PAGE = 70, 8, 16
POSITIONS = torch.arange(TOKENS)


def on_each_rank(size, step):
    """Threads stand in for the ranks."""
    barrier, sent = Barrier(size, timeout=60), [None] * size

    def run(rank):
        def all_gather(tensor):
            sent[rank] = tensor
            barrier.wait()
            gathered = torch.cat(sent)
            barrier.wait()
            return gathered

        return step(ranks.Ranks(rank, size, all_gather))

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))


def share(operands, rank=0, size=1):
    """Of one prompt whose keys are dealt out in turn: the indexer's arguments, and the slots."""
    table = torch.arange(5, dtype=torch.int32)[None]
    counts = ((POSITIONS + size - rank) // size).int()
    slots = (POSITIONS // size).where(POSITIONS % size == rank, -1)
    cache = torch.zeros(5, PAGE, 132, dtype=torch.uint8)
    write_index_cache(operands[2], cache, slots)
    return *operands[:2], cache, TokenMap(table, torch.zeros_like(counts), counts, TOKENS), slots


@pytest.fixture
def operands():
    q, weights = torch.randn(TOKENS, 32, 128), torch.randn(TOKENS, 32)
    return *quantize_index_queries(q, weights), torch.randn(TOKENS, 128)


@pytest.mark.parametrize(("min_tokens", "rows"), [(TOKENS, [23, 23, 24]), (TOKENS + 1, [70] * 3)])
def test_ranks_share_the_tokens_of_a_long_batch(operands, monkeypatch, min_tokens, rows):
    expected = layer.select_keys(*share(operands)[:4], TOPK)
    scored, topk = [], layer.indexer_topk
    monkeypatch.setattr(
        layer, "indexer_topk", lambda q, *a, **k: scored.append(len(q)) or topk(q, *a, **k)
    )

    def step(group):
        how = {"split_among": group, "split_min_tokens": min_tokens}
        return layer.select_keys(*share(operands)[:4], TOPK, **how)

    assert all(torch.equal(found, expected) for found in on_each_rank(3, step))
    assert sorted(scored) == rows


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_that_share_the_keys_find_one_top_k_and_one_softmax(operands, monkeypatch, size):
    monkeypatch.setattr(ranks, "MOST_GATHERED_BYTES", 30 * 4 * size * TOPK)
    operands[2][1] = torch.nan  # picked last, but before an empty column
    attention = LatentAttention(512, "plain")
    q, rows = torch.randn(TOKENS, 2, 576), torch.randn(TOKENS, 576)

    def attend(selection, tokens, slots):
        cache = torch.zeros(5, PAGE, 576)
        write_mla_cache(*rows.split([512, 64], 1), cache, slots)
        selected = positions_to_slots(selection, tokens.block_table, tokens.request_ids, PAGE)
        return attention.attend_share(q, cache, selected, 0.05)

    def step(group):
        *scored, tokens, slots = share(operands, group.rank, size)
        own = torch.empty(TOKENS, TOPK, dtype=torch.int32)
        layer.select_own_keys(*scored, tokens, group, own)
        assert ((own >= 0).int().diff() <= 0).all(), "a −1 stands before a position"
        return (own * size + group.rank).where(own >= 0, -1), *attend(own, tokens, slots)

    positions, outs, lses = map(torch.stack, zip(*on_each_rank(size, step), strict=True))
    expected = layer.select_keys(*share(operands)[:4], TOPK)
    merged = positions.transpose(0, 1).flatten(1).sort().values
    assert torch.equal(merged[:, -TOPK:], expected.sort().values)
    assert (merged[:, :-TOPK] == -1).all()
    out = (outs * lses.softmax(0)[..., None]).sum(0)
    torch.testing.assert_close(out, attend(expected, *share(operands)[3:])[0])
