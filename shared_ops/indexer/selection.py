"""Scoring each token's cached keys, and picking the best."""

import torch

from shared_ops.indexer.backends import INDEXER_SCORES, INDEXER_TOPK, TOPK_POSITIONS
from shared_ops.indexer.layout import E4M3, PagedKeys, check_cache
from shared_ops.runtime.checks import (
    INDEX_DTYPES,
    INT32,
    check_dense_rows,
    check_int,
    check_tensor,
)
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.torch_ops import opaque_op

# One token's scores must fit in the scratch memory, with room to spare.
MAX_KEYS = 1 << 24
_MAX_SLOTS = 1 << 31
_FLOAT32 = (torch.float32,)


@forward_only
def indexer_scores(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    key_counts: torch.Tensor,
    *,
    max_keys: int,
    backend: str | None = None,
) -> torch.Tensor:
    """fp32 [tokens, max_keys]: Σ over heads of weight · relu(q · k), for each key a token sees.

    q, e4m3 [tokens, heads, dim], and weights, fp32 [tokens, heads], come from
    `quantize_index_queries`. Token t sees the first `key_counts[t]` keys, and at most `max_keys`,
    of the pages in row `request_ids[t]` of block_table [requests, pages]. A token whose request is
    not in the table (-1, say) sees none. Unseen keys, and pages outside the cache, score −inf.
    """
    _check_batch(q, weights, PagedKeys(cache, block_table, request_ids, key_counts, max_keys))
    out = weights.new_full((q.shape[0], max_keys), float("-inf"))
    _indexer_scores(q, weights, cache, block_table, request_ids, key_counts, out, backend)
    return out


@forward_only
def topk_positions(
    scores: torch.Tensor,
    key_counts: torch.Tensor,
    topk: int,
    *,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """int32 [tokens, topk]: where the highest of each row's first `key_counts` scores stand.

    A row holds min(topk, its key count) positions in ascending order, then -1. Of equal scores the
    earliest wins, and NaN counts as −inf.
    """
    check_tensor("scores", scores, ("tokens", "keys"), _FLOAT32)
    _check_key_limit("the width of scores", scores.shape[1])
    check_tensor("key_counts", key_counts, (scores.shape[0],), INDEX_DTYPES, scores.device)
    out = _checked_output(out, scores, topk)
    _topk_positions(scores, key_counts, out, backend)
    return out


@forward_only
def indexer_topk(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    key_counts: torch.Tensor,
    topk: int,
    *,
    max_keys: int,
    as_slots: bool = False,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`topk_positions` of `indexer_scores`, in under 512 MB of scratch memory at any length.

    Prefills and decodes mix freely. `max_keys` is a bound known on the host: under a CUDA graph,
    the context length. With `as_slots`, positions come back as cache slots, and as -1 where their
    page is outside the cache.
    """
    _check_batch(q, weights, PagedKeys(cache, block_table, request_ids, key_counts, max_keys))
    if as_slots and cache.shape[0] * cache.shape[1] > _MAX_SLOTS:
        raise ValueError(f"as_slots needs a cache of at most {_MAX_SLOTS} slots, to fit int32")
    out = _checked_output(out, q, topk)
    _indexer_topk(
        q, weights, cache, block_table, request_ids, key_counts, max_keys, as_slots, out, backend
    )
    return out


def _check_batch(q: torch.Tensor, weights: torch.Tensor, keys: PagedKeys) -> None:
    check_tensor("q", q, ("tokens", "heads", "dim"), (E4M3,))
    (tokens, heads, dim), device = q.shape, q.device
    if heads == 0:
        raise ValueError("q must have at least one head")
    check_tensor("weights", weights, (tokens, heads), _FLOAT32, device)
    check_cache(keys.cache, dim, device)
    check_tensor("block_table", keys.block_table, ("requests", "pages"), INDEX_DTYPES, device)
    check_tensor("request_ids", keys.request_ids, (tokens,), INDEX_DTYPES, device)
    check_tensor("key_counts", keys.key_counts, (tokens,), INDEX_DTYPES, device)
    check_int("max_keys", keys.max_keys, 0)
    _check_key_limit("max_keys", keys.max_keys)


def _check_key_limit(name: str, keys: int) -> None:
    if keys > MAX_KEYS:
        raise ValueError(f"{name} must be at most {MAX_KEYS}; got {keys}")


def _checked_output(out: torch.Tensor | None, rows: torch.Tensor, topk: int) -> torch.Tensor:
    check_int("topk", topk, 1)
    if out is None:
        return rows.new_empty((rows.shape[0], topk), dtype=torch.int32)
    check_tensor("out", out, (rows.shape[0], topk), INT32, rows.device)
    check_dense_rows("out", out)
    return out


def _traits(q: torch.Tensor, cache: torch.Tensor) -> dict[str, int]:
    offsets = q.data_ptr() | q.stride(0) | q.stride(1) | cache.data_ptr() | cache.stride(0)
    _, heads, dim = q.shape
    return {"heads": heads, "dim": dim, "page_size": cache.shape[1], "aligned": offsets % 16 == 0}


@opaque_op("indexer_scores", mutates=("out",))
def _indexer_scores(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    key_counts: torch.Tensor,
    out: torch.Tensor,
    backend: str | None,
) -> None:
    run = INDEXER_SCORES.select(backend, q.device, q.dtype, **_traits(q, cache))
    if out.numel():
        run(q, weights, PagedKeys(cache, block_table, request_ids, key_counts, out.shape[1]), out)


@opaque_op("topk_positions", mutates=("out",))
def _topk_positions(
    scores: torch.Tensor, key_counts: torch.Tensor, out: torch.Tensor, backend: str | None
) -> None:
    run = TOPK_POSITIONS.select(backend, scores.device, scores.dtype, topk=out.shape[1])
    if out.numel():
        run(scores, key_counts, out)


@opaque_op("indexer_topk", mutates=("out",))
def _indexer_topk(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    key_counts: torch.Tensor,
    max_keys: int,
    as_slots: bool,
    out: torch.Tensor,
    backend: str | None,
) -> None:
    run = INDEXER_TOPK.select(backend, q.device, q.dtype, **_traits(q, cache), topk=out.shape[1])
    if out.numel():
        keys = PagedKeys(cache, block_table, request_ids, key_counts, max_keys)
        run(q, weights, keys, as_slots, out)
