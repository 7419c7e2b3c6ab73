"""The indexer's public functions: checks, allocation and dispatch."""

import torch

from shared_ops.formats.index_page import E4M3, check_cache
from shared_ops.indexer.backends import INDEXER_SCORES, INDEXER_TOPK, TOPK_POSITIONS
from shared_ops.indexer.call import PagedKeys
from shared_ops.runtime.checks import (
    INDEX_DTYPES,
    INT32,
    check_dense_rows,
    check_int,
    check_tensor,
)
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.replay import replayed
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
    """Σ over heads of weight · relu(q · k), for each key that a token sees.

    Args:
        q, weights: e4m3 [tokens, heads, dim] and float32 [tokens, heads], as
            `quantize_index_queries` gives them.
        cache: uint8 [pages, page_size, dim + 4], as `write_index_cache` fills it.
        block_table: [requests, pages], each request's pages.
        request_ids: [tokens], each token's row of the table. Outside it (−1, say), it sees no key.
        key_counts: [tokens], how many of its request's first keys each token sees.
        max_keys: a bound on `key_counts` that the host knows. Larger counts are cut to it.
        backend: a backend's name, or None for the fastest that supports the call.

    Returns:
        float32 [tokens, max_keys]. Unseen keys, and pages outside the cache, score −inf.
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
    """Where each row's highest scores stand. Of equal ones the earliest wins; NaN counts as −inf.

    Args:
        scores: float32 [tokens, keys].
        key_counts: [tokens], how many of each row's first scores count.
        topk: how many to pick.
        out: where to put the result. It must overlap no other argument.
        backend: a backend's name, or None for the fastest that supports the call.

    Returns:
        int32 [tokens, topk]: min(topk, key count) positions in ascending order, then −1.
    """
    check_tensor("scores", scores, ("tokens", "keys"), _FLOAT32)
    _check_key_limit("the width of scores", scores.shape[1])
    check_tensor("key_counts", key_counts, (scores.shape[0],), INDEX_DTYPES, scores.device)
    out = _checked_output(out, scores, topk)
    _topk_positions(scores, key_counts, out, backend)
    return out


@forward_only
@replayed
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
    scores: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """`topk_positions` of `indexer_scores`, in under 512 MB of scratch memory at any length.

    Args:
        q, weights, cache, block_table, request_ids, key_counts: as for `indexer_scores`. Prefills
            and decodes mix freely.
        topk, out: as for `topk_positions`.
        max_keys: a bound on `key_counts` that the host knows: under a CUDA graph, the context
            length.
        as_slots: give cache slots in place of positions, and −1 for a page outside the cache.
        scores: float32 [tokens, topk], to receive each picked key's score, and −inf beside each
            −1. Not with `as_slots`.
        backend: a backend's name, or None for the fastest that supports the call.
    """
    _check_batch(q, weights, PagedKeys(cache, block_table, request_ids, key_counts, max_keys))
    if as_slots and cache.shape[0] * cache.shape[1] > _MAX_SLOTS:
        raise ValueError(f"as_slots needs a cache of at most {_MAX_SLOTS} slots, to fit int32")
    out = _checked_output(out, q, topk)
    if scores is not None:
        if as_slots:
            raise ValueError("scores cannot be asked for together with as_slots")
        check_tensor("scores", scores, tuple(out.shape), _FLOAT32, q.device)
    _indexer_topk(
        q, weights, cache, block_table, request_ids, key_counts, max_keys, as_slots, out, scores,
        backend,
    )  # fmt: skip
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


@opaque_op("indexer_topk", mutates=("out", "scores"))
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
    scores: torch.Tensor | None,
    backend: str | None,
) -> None:
    run = INDEXER_TOPK.select(backend, q.device, q.dtype, **_traits(q, cache), topk=out.shape[1])
    if out.numel():
        keys = PagedKeys(cache, block_table, request_ids, key_counts, max_keys)
        run(q, weights, keys, as_slots, out, scores)
