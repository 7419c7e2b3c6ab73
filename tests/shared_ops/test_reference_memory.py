"""The references stay within 512 MB of scratch memory at sizes that a server reaches."""

import pytest
import torch

from shared_ops import (
    index_cache_views,
    indexer_topk,
    quantize_index_queries,
    sparse_mla_attention,
    topk_positions,
)
from tests.support.memory import scratch_bytes

pytestmark = pytest.mark.slow


def bounded(call):
    scratch, result = scratch_bytes(call)
    assert 1e6 < scratch < 512e6
    return result


def test_the_best_of_sixteen_million_keys():
    keys, wanted = 1 << 24, [5, (1 << 20) + 5, (1 << 24) - 4096 + 5]
    cache = torch.zeros(2, 4096, 8, dtype=torch.uint8)
    values, scales = index_cache_views(cache)
    values[1, 5], scales[:] = 1.0, 1.0
    table = torch.zeros(1, keys // 4096, dtype=torch.int32)
    table[0, [position // 4096 for position in wanted]] = 1
    queries = quantize_index_queries(torch.ones(1, 1, 4), torch.ones(1, 1))
    batch = (*queries, cache, table, torch.tensor([0]), torch.tensor([keys]))
    picked = bounded(lambda: indexer_topk(*batch, 5, max_keys=keys))
    assert picked.tolist() == [[0, 1, *wanted]]

    scores = torch.zeros(1, keys)
    scores[0, wanted] = 1
    assert torch.equal(bounded(lambda: topk_positions(scores, batch[-1], 5)), picked)


def test_many_heads_with_one_row_each():
    kv = torch.randn(1, 1, 576).bfloat16()
    q, indices = kv.expand(5120, 128, -1), torch.zeros(5120, 1, dtype=torch.int32)
    out, _, _ = bounded(lambda: sparse_mla_attention(q, kv, indices, 0.04))
    assert (out[::511] == kv[..., :512]).all()


def test_the_queries_of_a_long_chunk():
    q, weights = torch.randn(1, 64, 128).bfloat16(), torch.randn(1, 64)
    many = q.expand(20480, -1, -1), weights.expand(20480, -1)
    values, scales = bounded(lambda: quantize_index_queries(*many))
    one_value, one_scale = quantize_index_queries(q, weights)
    assert (values[::1023].float() == one_value.float()).all()
    assert (scales == one_scale).all()
