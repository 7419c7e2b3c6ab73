"""Random indexer batches, and the right answers worked out one token at a time."""

import math
from typing import NamedTuple

import pytest
import torch

from shared_ops import index_cache_views
from tests.support.tensors import Guarded, needs_hopper

E4M3 = torch.float8_e4m3fn
each_backend = pytest.mark.parametrize("backend", ["reference", "triton"])
# Triton's interpreter takes a tenth of a second for each row of a top-k.
each_backend_slowly = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=pytest.mark.slow)]
)
each_scorer = pytest.mark.parametrize(
    "backend",
    ["reference", "triton", pytest.param("hopper", marks=[pytest.mark.gpu, needs_hopper])],
)


class Batch(NamedTuple):
    """The leading arguments of `indexer_scores` and `indexer_topk`."""

    q: torch.Tensor
    weights: torch.Tensor
    cache: torch.Tensor
    block_table: torch.Tensor
    request_ids: torch.Tensor
    key_counts: torch.Tensor

    def of_tokens(self, tokens):
        per_token = ("q", "weights", "request_ids", "key_counts")
        return self._replace(**{name: getattr(self, name)[tokens] for name in per_token})

    def slots(self, token):
        """The slot of each key that this token sees; -1 where its page is outside the cache."""
        request, (pages, page_size, _) = int(self.request_ids[token]), self.cache.shape
        if not 0 <= request < len(self.block_table):
            return []
        slots = [
            page * page_size + offset if 0 <= page < pages else -1
            for page in self.block_table[request].tolist()
            for offset in range(page_size)
        ]
        return slots[: max(0, int(self.key_counts[token]))]


def make_batch(requests, device, *, heads=4, dim=128, page_size=64, gap=0, index=torch.int32):
    """`requests` holds (new tokens, keys in all). Pages are shuffled, and unused keys are NaN."""
    table_width = max(math.ceil(keys / page_size) for _, keys in requests)
    pages = len(requests) * table_width + 1
    table = torch.randperm(pages)[1:].view(len(requests), table_width)
    cache = Guarded((pages, page_size, dim + 4), torch.uint8, device, gap).tensor
    values, scales = index_cache_views(cache)
    request_ids, key_counts = [], []
    for request, (tokens, keys) in enumerate(requests):
        positions = torch.arange(keys)
        where = (table[request, positions // page_size], positions % page_size)
        values.view(torch.uint8)[where] = torch.randn(keys, dim).to(device, E4M3).view(torch.uint8)
        scales[where] = (torch.rand(keys) + 0.5).to(device)
        request_ids += [request] * tokens
        key_counts += range(keys - tokens + 1, keys + 1)
    q = torch.randn(len(request_ids), heads + 1, dim).to(device, E4M3)[:, :heads]
    weights = torch.randn(len(request_ids), heads + 1).to(device)[:, 1:]
    indices = (torch.as_tensor(x).to(device, index) for x in (table, request_ids, key_counts))
    return Batch(q, weights, cache, *indices)


def expected_scores(batch, max_keys):
    """In float64."""
    values, scales = index_cache_views(batch.cache.cpu())
    keys = (values.double() * scales[..., None]).flatten(0, 1)
    scores = torch.full((len(batch.q), max_keys), -math.inf, dtype=torch.float64)
    for token, (q, weights) in enumerate(zip(batch.q.cpu(), batch.weights.cpu(), strict=True)):
        slots = torch.tensor(batch.slots(token)[:max_keys], dtype=torch.long)
        row = (keys[slots] @ q.double().T).relu() @ weights.double()
        scores[token, : len(slots)] = row.masked_fill(slots < 0, -math.inf)
    return scores


def expected_positions(scores, key_counts, topk):
    rows = []
    for row, count in zip(scores.tolist(), key_counts, strict=True):
        costs = [math.inf if math.isnan(score) else -score for score in row[: max(0, int(count))]]
        best = sorted(sorted(range(len(costs)), key=costs.__getitem__)[:topk])
        rows.append(best + [-1] * (topk - len(best)))
    return rows
