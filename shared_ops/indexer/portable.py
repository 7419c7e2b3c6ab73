"""The `triton` backend: grids, scratch memory and launches. `hopper` brings its own scorer."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from shared_ops.indexer import tuning
from shared_ops.indexer.call import PagedKeys
from shared_ops.indexer.kernels.pages import KernelKeys
from shared_ops.indexer.kernels.scores import indexer_scores_kernel
from shared_ops.indexer.kernels.spans import Queries
from shared_ops.indexer.kernels.topk import topk_kernel
from shared_ops.runtime.arithmetic import cdiv, next_power_of_2, round_up
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import Gpu, gpu_of
from shared_ops.runtime.launch import Launcher

_ROW_ALIGNMENT = 32  # scores: a cache line

_NO_CACHE = KernelKeys._make([None] * len(KernelKeys._fields))

# (GPU, heads, dim, page size) -> the scoring kernel
Scorer = Callable[[Gpu, int, int, int], Launcher]


class _TopkPlan(NamedTuple):
    """Top-k over rows of one length. The kernel describes a row of their scratch."""

    launch: Launcher
    tiles: int
    buffers_offset: int
    buffer_size: int
    width: int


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
    _score(scorer, q, weights, keys, 1, out, out.new_empty(len(out), dtype=torch.int32))


def topk_positions(scores: torch.Tensor, key_counts: torch.Tensor, out: torch.Tensor) -> None:
    """The kernel reads aligned rows, so the scores are copied into its scratch memory."""
    width = scores.shape[1]
    plan = _topk_plan(gpu_of(out.device), width, out.shape[1], 1)
    scratch = _scratch(plan, out)
    rows = scratch.shape[0]
    chunks = (tensor.split(rows) for tensor in (scores, dense_rows(key_counts), out))
    for some_scores, counts, picked in zip(*chunks, strict=True):
        scratch[: len(counts), :width] = some_scores
        keys = _NO_CACHE._replace(key_counts=counts, capacity=width)
        _select(plan, scratch, out.new_zeros(rows), keys, False, picked)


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
    plan = _topk_plan(gpu_of(q.device), keys.capacity, topk, keys.cache.shape[1])
    scratch = _scratch(plan, out)
    rows = scratch.shape[0]
    arrivals = out.new_empty(rows)
    chunks = [(q, weights, keys, out)]  # slicing costs the host more than a launch
    if rows < tokens:
        ranges = (slice(start, start + rows) for start in range(0, tokens, rows))
        chunks = [(q[some], weights[some], keys.of_tokens(some), out[some]) for some in ranges]
    min_keys = topk + 1 if scores is None else 1  # fewer keys are all picked, whatever they score
    for index, (queries, head_weights, their_keys, picked) in enumerate(chunks):
        _score(scorer, queries, head_weights, their_keys, min_keys, scratch, arrivals)
        _select(plan, scratch, arrivals, _kernel_keys(their_keys), as_slots, picked)
        if scores is not None:  # top-k leaves each row's scores at its start
            found = scratch.gather(1, picked.clamp(min=0).long())
            scores[index * rows :][:rows] = found.masked_fill_(picked < 0, float("-inf"))


def _kernel_keys(keys: PagedKeys) -> KernelKeys:
    cache, table = keys.cache, dense_rows(keys.block_table)
    return KernelKeys(
        cache, cache.stride(0), cache.shape[0], table, table.stride(0), table.shape[0],
        dense_rows(keys.request_ids), dense_rows(keys.key_counts), keys.capacity,
    )  # fmt: skip


def _scratch(plan: _TopkPlan, out: torch.Tensor) -> torch.Tensor:
    """Rows for all the tokens, or for an even share of them."""
    tokens = out.shape[0]
    chunks = cdiv(tokens, max(1, tuning.SCRATCH_BYTES // (4 * plan.width)))
    return out.new_empty((cdiv(tokens, chunks), plan.width), dtype=torch.float32)


def _score(
    scorer: Scorer,
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: PagedKeys,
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
        (tokens, splits), queries, _kernel_keys(keys), out, out.stride(0), arrivals,
        tokens, min_keys, min_span,
    )  # fmt: skip


def _select(
    plan: _TopkPlan,
    scratch: torch.Tensor,
    arrivals: torch.Tensor,
    keys: KernelKeys,
    as_slots: bool,
    out: torch.Tensor,
) -> None:
    tokens, topk = out.shape
    to_fill_gpu = cdiv(2 * gpu_of(out.device).multiprocessors, tokens)
    plan.launch(
        (tokens, min(plan.tiles, to_fill_gpu)), scratch, arrivals, out, keys, int(as_slots), topk,
        out.stride(0), plan.width, plan.buffers_offset, plan.buffer_size,
    )  # fmt: skip


@lru_cache(maxsize=256)
def _topk_plan(gpu: Gpu, capacity: int, topk: int, page_size: int) -> _TopkPlan:
    launch, tile = _selector(gpu, next_power_of_2(topk), page_size)
    tiles = max(1, cdiv(capacity, tile))
    scores = round_up(max(1, capacity), _ROW_ALIGNMENT)
    buffer = round_up(tiles * topk, _ROW_ALIGNMENT) if tiles > 1 else 0
    return _TopkPlan(launch, tiles, scores, buffer, scores + 4 * buffer + tiles * tile // 32)


@cache
def _selector(gpu: Gpu, padded_topk: int, page_size: int) -> tuple[Launcher, int]:
    tile, warps = tuning.topk_tiles(gpu, padded_topk)
    launch = Launcher(
        topk_kernel,
        PAGE=page_size,
        TILE=tile,
        SMALL_TILE=tile // 4,
        BLOCK=min(padded_topk, 2048),
        num_warps=warps,
        num_stages=1,
    )
    return launch, tile
