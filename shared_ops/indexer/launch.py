"""The Triton backend: grids, scratch memory and launches. Importing this module imports Triton."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from triton import next_power_of_2

from shared_ops.indexer import tuning
from shared_ops.indexer.kernels.quantize import quantize_kernel, write_index_cache_kernel
from shared_ops.indexer.kernels.scores import indexer_scores_kernel
from shared_ops.indexer.kernels.topk import topk_round_kernel
from shared_ops.indexer.layout import PagedKeys
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import Gpu, gpu_of
from shared_ops.runtime.launch import Launcher

_ROUNDED_PER_PROGRAM = 2048
_ROW_ALIGNMENT = 32  # scores: a cache line

# (GPU, heads, dim, page size) -> the scoring kernel
Scorer = Callable[[Gpu, int, int, int], Launcher]


class _Tournament(NamedTuple):
    """The rounds of top-k over rows of one length, and the layout of a row of their scratch.

    A row holds the scores, two buffers of candidates that the rounds take in turns, the
    positions of those candidates, and a bit for each score.
    """

    launch: Launcher
    rounds: tuple[tuple[int, int, int], ...]  # tiles, source offset, target offset
    positions_offset: int
    stash_offset: int
    width: int


@cache
def _portable_scorer(gpu: Gpu, heads: int, dim: int, page_size: int) -> Launcher:
    shapes = tuning.score_shapes(heads, dim, page_size)
    return Launcher(
        indexer_scores_kernel,
        **shapes,
        NATIVE=gpu.converts_e4m3,
        GROUP=tuning.portable_group(shapes["BLOCK_H"]),
        num_stages=tuning.PORTABLE_STAGES,
    )


def quantize_e4m3(
    x: torch.Tensor, weights: torch.Tensor | None, values: torch.Tensor, scales: torch.Tensor
) -> None:
    tokens, heads, dim = x.shape
    x, weights = dense_rows(x), None if weights is None else dense_rows(weights)
    launch, block_rows = _rounder(gpu_of(x.device), dim, None)
    launch(
        (_cdiv(tokens * heads, block_rows),),
        *(x, weights, values.view(torch.uint8), scales, tokens * heads, heads),
        *(x.stride(0), x.stride(1), 0 if weights is None else weights.stride(0)),
    )


def write_index_cache(k: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
    (tokens, dim), (pages, page_size, _) = k.shape, cache.shape
    k = dense_rows(k)
    launch, block_rows = _rounder(gpu_of(k.device), dim, page_size)
    launch(
        (_cdiv(tokens, block_rows),),
        *(k, cache, dense_rows(slots), tokens, pages, k.stride(0), cache.stride(0)),
    )


def indexer_scores(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: PagedKeys,
    out: torch.Tensor,
    scorer: Scorer = _portable_scorer,
) -> None:
    _score(scorer, q, weights, _with_dense_rows(keys), 1, out)


def topk_positions(scores: torch.Tensor, key_counts: torch.Tensor, out: torch.Tensor) -> None:
    """The kernel reads aligned rows, so the scores are copied into its scratch memory."""
    width = scores.shape[1]
    plan = _tournament(gpu_of(out.device), width, out.shape[1], 1)
    scratch = _scratch(plan, out)
    rows = scratch.shape[0]
    parts = (tensor.split(rows) for tensor in (scores, dense_rows(key_counts), out))
    for some_scores, counts, picked in zip(*parts, strict=True):
        scratch[: len(counts), :width] = some_scores
        _select(plan, scratch, picked, None, None, counts, 0, width, 0, 0, 0)


def indexer_topk(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: PagedKeys,
    as_slots: bool,
    out: torch.Tensor,
    scorer: Scorer = _portable_scorer,
) -> None:
    keys = _with_dense_rows(keys)
    (tokens, topk), (pages, page_size, _) = out.shape, keys.cache.shape
    table, capacity = keys.block_table, keys.capacity
    plan = _tournament(gpu_of(q.device), capacity, topk, page_size)
    scratch = _scratch(plan, out)
    rows = scratch.shape[0]
    parts = [(q, weights, keys, out)]  # slicing costs the host more than a launch
    if rows < tokens:
        chunks = (slice(start, start + rows) for start in range(0, tokens, rows))
        parts = [(q[chunk], weights[chunk], keys.of_tokens(chunk), out[chunk]) for chunk in chunks]
    for queries, head_weights, part, picked in parts:
        _score(scorer, queries, head_weights, part, topk + 1, scratch)
        _select(
            *(plan, scratch, picked, table, part.request_ids, part.key_counts),
            *(table.shape[0], capacity, table.stride(0), pages, int(as_slots)),
        )


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _with_dense_rows(keys: PagedKeys) -> PagedKeys:
    cache, table, request_ids, key_counts, max_keys = keys
    return PagedKeys(
        cache, dense_rows(table), dense_rows(request_ids), dense_rows(key_counts), max_keys
    )


def _scratch(plan: _Tournament, out: torch.Tensor) -> torch.Tensor:
    """Rows for all the tokens, or for an even share of them."""
    tokens = out.shape[0]
    chunks = _cdiv(tokens, max(1, tuning.SCRATCH_BYTES // (4 * plan.width)))
    return out.new_empty((_cdiv(tokens, chunks), plan.width), dtype=torch.float32)


def _score(
    scorer: Scorer,
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: PagedKeys,
    min_keys: int,
    out: torch.Tensor,
) -> None:
    cache, table, request_ids, key_counts, _ = keys
    (tokens, heads, dim), (pages, page_size, _) = q.shape, cache.shape
    if pages == 0:  # the kernel reads page 0 in place of an absent one
        out.fill_(float("-inf"))
        return
    gpu, capacity = gpu_of(q.device), keys.capacity
    launch = scorer(gpu, heads, dim, page_size)
    splits, min_tiles = tuning.score_splits(gpu, tokens, capacity)
    q, weights = dense_rows(q.view(torch.uint8)), dense_rows(weights)
    launch(
        (tokens, splits),
        *(q, weights, cache, table, request_ids, key_counts, out),
        *(tokens, table.shape[0], capacity, table.stride(0), pages, min_keys, out.stride(0)),
        *(min_tiles, q.stride(0), q.stride(1), weights.stride(0), cache.stride(0)),
    )


def _select(
    plan: _Tournament, scratch: torch.Tensor, out: torch.Tensor, *rows: torch.Tensor | int | None
) -> None:
    """`rows` are the kernel's arguments from `table` to `as_slots`."""
    tokens, topk = out.shape
    to_fill_gpu = _cdiv(2 * gpu_of(out.device).multiprocessors, tokens)
    for index, (tiles, source, target) in enumerate(plan.rounds):
        plan.launch(
            (tokens, min(tiles, to_fill_gpu)),
            *(scratch, out, *rows, index, topk, out.stride(0)),
            *(plan.width, source, target, plan.positions_offset, plan.stash_offset),
        )


@lru_cache(maxsize=256)
def _tournament(gpu: Gpu, capacity: int, topk: int, page_size: int) -> _Tournament:
    launch, tile = _selector(gpu, next_power_of_2(topk), page_size)
    tiles = max(1, _cdiv(capacity, tile))
    first = _cdiv(max(1, capacity), _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    buffer = _cdiv(tiles * topk, _ROW_ALIGNMENT) * _ROW_ALIGNMENT if tiles > 1 else 0
    rounds = [(tiles, 0, first)]
    while tiles > 1:
        tiles, source = _cdiv(tiles * topk, tile), rounds[-1][2]
        rounds.append((tiles, source, first + buffer if source == first else first))
    stash = first + 4 * buffer
    return _Tournament(launch, tuple(rounds), 2 * buffer, stash, stash + rounds[0][0] * tile // 32)


@cache
def _selector(gpu: Gpu, padded_topk: int, page_size: int) -> tuple[Launcher, int]:
    tile, warps = tuning.topk_tiles(gpu, padded_topk)
    launch = Launcher(
        topk_round_kernel,
        PAGE=page_size,
        TILE=tile,
        SMALL_TILE=tile // 4,
        BLOCK=min(padded_topk, 2048),
        num_warps=warps,
        num_stages=1,
    )
    return launch, tile


@cache
def _rounder(gpu: Gpu, dim: int, page_size: int | None) -> tuple[Launcher, int]:
    """The kernel that rounds into pages of this size, or into a dense tensor."""
    block = next_power_of_2(dim)
    rows = max(1, _ROUNDED_PER_PROGRAM // block)
    constants = {"DIM": dim, "NATIVE": gpu.converts_e4m3, "BLOCK_ROWS": rows, "BLOCK_D": block}
    if page_size is None:
        return Launcher(quantize_kernel, **constants), rows
    return Launcher(write_index_cache_kernel, PAGE=page_size, **constants), rows
