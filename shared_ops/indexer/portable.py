"""The `triton` backend: grids, scratch memory and launches. `hopper` brings its own scorer."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from shared_ops.indexer import tuning
from shared_ops.indexer.call import PagedKeys
from shared_ops.indexer.kernels.pages import KernelKeys
from shared_ops.indexer.kernels.scores import indexer_scores_kernel
from shared_ops.indexer.kernels.spans import Queries
from shared_ops.indexer.kernels.topk import topk_kernel
from shared_ops.runtime.arithmetic import cdiv, round_up
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import Gpu, gpu_of
from shared_ops.runtime.launch import Launcher

_ROW_ALIGNMENT = 32  # scores: a cache line
_PICKS_AT_A_TIME = 1 << 22  # `gather` takes them as int64, beside the scratch memory

_NO_CACHE = KernelKeys._make([None] * len(KernelKeys._fields))

# (GPU, heads, dim, page size) -> the scoring kernel
Scorer = Callable[[Gpu, int, int, int], Launcher]


class _Scratch(NamedTuple):
    """Top-k's memory, for as many tokens as fit. The kernel describes a row."""

    rows: torch.Tensor
    arrivals: torch.Tensor
    parts: int
    lists_offset: int
    lists_size: int


@cache
def _portable_scorer(gpu: Gpu, heads: int, dim: int, page_size: int) -> Launcher:
    shapes = tuning.score_shapes(heads, dim, page_size)
    tiles = tuning.portable_scores(gpu, shapes["BLOCK_H"])
    return Launcher(indexer_scores_kernel, **shapes, **tiles, NATIVE=gpu.converts_e4m3)


def indexer_scores(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: PagedKeys,
    out: torch.Tensor,
    scorer: Scorer = _portable_scorer,
) -> None:
    arrivals = out.new_empty(len(out), dtype=torch.int32)
    _score(scorer, q, weights, _kernel_keys(keys), 1, out, arrivals)


def topk_positions(scores: torch.Tensor, key_counts: torch.Tensor, out: torch.Tensor) -> None:
    """The kernel reads aligned rows, so the scores are copied into its scratch memory."""
    width = scores.shape[1]
    scratch = _scratch(width, out)
    chunks = (tensor.split(len(scratch.rows)) for tensor in (scores, dense_rows(key_counts), out))
    for some_scores, counts, picked in zip(*chunks, strict=True):
        scratch.rows[: len(counts), :width] = some_scores
        scratch.arrivals.zero_()
        keys = _NO_CACHE._replace(key_counts=counts, capacity=width)
        _select(scratch, keys, False, picked)


def indexer_topk(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: PagedKeys,
    as_slots: bool,
    out: torch.Tensor,
    scores: torch.Tensor | None = None,
    scorer: Scorer = _portable_scorer,
) -> None:
    tokens, topk = out.shape
    scratch = _scratch(keys.capacity, out)
    rows = scratch.rows.shape[0]
    chunks = [(q, weights, keys, out)]  # slicing costs the host more than a launch
    if rows < tokens:
        ranges = (slice(start, start + rows) for start in range(0, tokens, rows))
        chunks = [(q[some], weights[some], keys.of_tokens(some), out[some]) for some in ranges]
    min_keys = topk + 1 if scores is None else 1  # fewer keys are all picked, whatever they score
    for index, (queries, head_weights, their_keys, picked) in enumerate(chunks):
        seen = _kernel_keys(their_keys)
        _score(scorer, queries, head_weights, seen, min_keys, scratch.rows, scratch.arrivals)
        _select(scratch, seen, as_slots, picked)
        if scores is not None:
            _read_scores(scratch.rows[: len(picked)], picked, scores[index * rows :][:rows])


def _read_scores(rows: torch.Tensor, picked: torch.Tensor, scores: torch.Tensor) -> None:
    """Top-k leaves each row's scores at its start."""
    tokens = max(1, _PICKS_AT_A_TIME // picked.shape[1])
    chunks = (tensor.split(tokens) for tensor in (rows, picked, scores))
    for some_rows, positions, found in zip(*chunks, strict=True):
        torch.gather(some_rows, 1, positions.long().clamp_(min=0), out=found)
        found.masked_fill_(positions < 0, float("-inf"))


def _kernel_keys(keys: PagedKeys) -> KernelKeys:
    cache, table = keys.cache, dense_rows(keys.block_table)
    return KernelKeys(
        cache, cache.stride(0), cache.shape[0], table, table.stride(0), table.shape[0],
        dense_rows(keys.request_ids), dense_rows(keys.key_counts), keys.capacity,
    )  # fmt: skip


def _scratch(capacity: int, out: torch.Tensor) -> _Scratch:
    """Rows for all the tokens, or for an even share of them."""
    tokens, topk = out.shape
    tile = tuning.topk_tile(topk)
    width = scores = round_up(max(1, capacity), _ROW_ALIGNMENT)
    parts, lists = 1, 0
    if capacity > tile:
        parts = tuning.topk_parts(gpu_of(out.device), min(tokens, _rows_that_fit(scores)), capacity)
        lists = min(parts * tile, scores)
        width += 2 * lists + round_up(parts, _ROW_ALIGNMENT)
    rows = _even_share(tokens, _rows_that_fit(width))
    memory = out.new_empty((rows, width), dtype=torch.float32)
    return _Scratch(memory, out.new_empty(rows), parts, scores, lists)


def _even_share(tokens: int, most: int) -> int:
    """In whole groups if there is room: the tokens of a cut group each load every key."""
    if tokens <= most:
        return tokens
    group = tuning.LARGEST_GROUP if most >= tuning.LARGEST_GROUP else 1
    groups = cdiv(tokens, group)
    return group * cdiv(groups, cdiv(groups, most // group))


def _rows_that_fit(width: int) -> int:
    return max(1, tuning.SCRATCH_BYTES // (4 * width))


def _score(
    scorer: Scorer,
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: KernelKeys,
    min_keys: int,
    out: torch.Tensor,
    arrivals: torch.Tensor,
) -> None:
    (tokens, heads, dim), (pages, page_size, _) = q.shape, keys.cache.shape
    if pages == 0:  # the kernel reads page 0 in place of an absent one
        out.fill_(float("-inf"))
        arrivals.zero_()
        return
    gpu = gpu_of(q.device)
    splits, min_span = tuning.score_splits(gpu, tokens, keys.capacity)
    q, weights = dense_rows(q.view(torch.uint8)), dense_rows(weights)
    if (q.storage_offset() | q.stride(0) | q.stride(1)) % 4:  # the kernel may read words
        q = q.clone(memory_format=torch.contiguous_format)
    queries = Queries(q, q.stride(0), q.stride(1), weights, weights.stride(0))
    scorer(gpu, heads, dim, page_size)(
        (tokens, splits), queries, keys, out, out.stride(0), arrivals, tokens, min_keys, min_span
    )


def _select(scratch: _Scratch, keys: KernelKeys, as_slots: bool, out: torch.Tensor) -> None:
    tokens, topk = out.shape
    page_size = 1 if keys.cache is None else keys.cache.shape[1]
    gpu, tile = gpu_of(out.device), tuning.topk_tile(topk)
    _selector(gpu, tile, page_size)(
        (tokens, scratch.parts), scratch.rows, scratch.arrivals, out, keys, int(as_slots), topk,
        tuning.longest_held_row(gpu, tokens, tile), out.stride(0), scratch.rows.stride(0),
        scratch.lists_offset, scratch.lists_size,
    )  # fmt: skip


@cache
def _selector(gpu: Gpu, tile: int, page_size: int) -> Launcher:
    return Launcher(topk_kernel, PAGE=page_size, **tuning.topk_shapes(gpu, tile))
