"""The `triton` backend: grids, scratch memory and launches. The others share its `Plan`."""

from functools import cache
from typing import Any, NamedTuple

import torch

from shared_ops.formats.addressing import kernel_cache
from shared_ops.formats.page import LATENT_DIM, PageFormat
from shared_ops.runtime.arithmetic import cdiv
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.launch import Launcher
from shared_ops.sparse_mla import tuning
from shared_ops.sparse_mla.call import AttentionCall
from shared_ops.sparse_mla.kernels.attention import sparse_mla_portable
from shared_ops.sparse_mla.kernels.cache_read import mla_cache_read
from shared_ops.sparse_mla.kernels.cache_write import mla_cache_write
from shared_ops.sparse_mla.kernels.common import Queries
from shared_ops.sparse_mla.kernels.merge import sparse_mla_merge
from shared_ops.sparse_mla.kernels.results import PARTIAL_SIZE, Results
from shared_ops.sparse_mla.kernels.slots import mla_positions_to_slots

_MERGE_BLOCK = LATENT_DIM // 2
_SLOTS_BLOCK = 512
_READ_BLOCK = 32
_UNSHARED = {"GROUP": 1, "SKIP": None}  # `SharedGathers` sets these constants


class Problem(NamedTuple):
    """What a plan depends on."""

    device: torch.device
    heads: int
    has_rope: bool
    kv_format: PageFormat
    d_v: int
    two_caches: bool

    @classmethod
    def of(cls, call: AttentionCall) -> "Problem":
        _, heads, width = call.q.shape
        d_v, two_caches = call.out.shape[2], call.extra is not None
        return cls(call.q.device, heads, width > LATENT_DIM, call.cache.format, d_v, two_caches)

    @property
    def scaled(self) -> bool:
        return self.kv_format.scale_group is not None


class Plan:
    """One attention kernel at one tiling, and the merge of its splits.

    With `early_merge`, a device function that waits for the kernel, the merge is launched while
    the kernel still runs.
    """

    def __init__(
        self,
        kernel: Any,
        problem: Problem,
        tiling: tuning.Tiling,
        early_merge: Any = None,
        **constants: Any,
    ) -> None:
        self._tiling = tiling
        self._capacity = gpu_of(problem.device).multiprocessors * tiling.resident
        shared = {"D_V": problem.d_v, "SCALED": problem.scaled}
        constants = {x: off for x, off in _UNSHARED.items() if x in kernel.arg_names} | constants
        constants |= {"HAS_EXTRA": problem.two_caches}
        if not problem.two_caches:
            constants["extra"] = None
        self._attend = Launcher(
            kernel, HAS_ROPE=problem.has_rope, num_warps=tiling.warps, **shared, **constants
        )
        self._merge = Launcher(
            sparse_mla_merge,
            MAX_SPLITS=tuning.MAX_SPLITS,
            BLOCK_D=_MERGE_BLOCK,
            WAIT=early_merge,
            num_warps=1,
            **shared,
            **({"launch_pdl": True} if early_merge else {}),
        )
        self._warm: set[tuple[Any, ...]] = set()

    def run(self, call: AttentionCall) -> None:
        tokens, heads, _ = call.q.shape
        topk, head_blocks = call.columns, cdiv(heads, self._tiling.heads)
        unsplit, size = tuning.split_topk(tokens, head_blocks, topk, self._tiling, self._capacity)
        if call.batch_invariant:
            unsplit = tokens
        if not tokens:  # shared gathers took them all
            self.warm_up(call)
        if unsplit:
            self._launch(call.of_tokens(0, unsplit), head_blocks, max(topk, 1))
        if unsplit < tokens:
            self._launch(call.of_tokens(unsplit, tokens), head_blocks, size)

    def is_long(self, tokens: int) -> bool:
        """Whether so many tokens make enough waves for the last one's idle time not to count."""
        return tokens > tuning.MAX_WAVES_WITH_A_TAIL * self._capacity

    def is_warm(self, call: AttentionCall) -> bool:
        return _kind(call) in self._warm

    def warm_up(self, call: AttentionCall) -> None:
        """Compiles for calls like this one, by launching an empty grid."""
        if not self.is_warm(call):
            self._launch(call, 0, max(call.columns, 1))

    def _start(self, grid: tuple[int, int], *arguments: Any) -> None:
        self._attend(grid, *arguments)

    def _launch(self, call: AttentionCall, head_blocks: int, split_size: int) -> None:
        q, out = dense_rows(call.q), call.out
        cache, *extra = (kernel_cache(*cache) for cache in call.caches)
        sink = None if call.attn_sink is None else dense_rows(call.attn_sink)
        tokens, heads, _ = q.shape
        splits, partials = max(1, cdiv(call.columns, split_size)), out
        if splits > 1:
            partials = q.new_empty(tokens * heads * splits * PARTIAL_SIZE)
        queries = Queries(q, q.stride(0), q.stride(1))
        statistics = call.max_logits, call.lse
        results = Results(out, out.stride(0), out.stride(1), *statistics, partials, sink, heads)
        grid = (tokens * head_blocks, splits)
        self._start(grid, queries, cache, results, call.sm_scale, split_size, *extra)

        # An empty grid compiles the merge during warm-up, whatever batch that runs.
        if splits > 1 or _kind(call) not in self._warm:
            self._warm.add(_kind(call))
            rows = tokens * heads if splits > 1 else 0
            self._merge((rows, LATENT_DIM // _MERGE_BLOCK), results, splits)


def _kind(call: AttentionCall) -> tuple[Any, ...]:
    """What else selects a compilation, among calls of one plan."""
    caches = [(x.lengths is None, x.format.paging(x.kv).page_size) for x in call.caches]
    return call.q.dtype, call.attn_sink is None, *caches


@cache
def _portable_plan(problem: Problem) -> Plan:
    scale_group = problem.kv_format.scale_group
    tiling = tuning.portable_tiling(gpu_of(problem.device), problem.heads, scale_group)
    return Plan(
        sparse_mla_portable,
        problem,
        tiling,
        BLOCK_H=tiling.heads,
        BLOCK_N=tiling.rows,
        TILE_WIDTH=tuning.portable_tile_width(scale_group),
        num_stages=tiling.stages,
    )


def attention(call: AttentionCall) -> None:
    _portable_plan(Problem.of(call)).run(call)


@cache
def _writer(latent_dim: int, rope_dim: int) -> Launcher:
    return Launcher(mla_cache_write, LATENT_DIM=latent_dim, ROPE_DIM=rope_dim, num_warps=2)


def write_cache(
    latent: torch.Tensor,
    rope: torch.Tensor | None,
    kv: torch.Tensor,
    kv_format: PageFormat,
    slots: torch.Tensor,
) -> None:
    rope_dim = 0 if rope is None else rope.shape[1]
    latent = dense_rows(latent)
    rope = latent if rope is None else dense_rows(rope)
    cache = kernel_cache(kv, kv_format, slots[:, None])
    launch = _writer(latent.shape[1], rope_dim)
    launch((len(latent),), latent, rope, cache, latent.stride(0), rope.stride(0))


@cache
def _reader(kv_format: PageFormat, has_rope: bool) -> Launcher:
    tile_width = tuning.portable_tile_width(kv_format.scale_group)
    return Launcher(mla_cache_read, HAS_ROPE=has_rope, BLOCK_N=_READ_BLOCK, TILE_WIDTH=tile_width)


def read_cache(
    kv: torch.Tensor, kv_format: PageFormat, slots: torch.Tensor, out: torch.Tensor
) -> None:
    count, width = out.shape
    cache = kernel_cache(kv, kv_format, slots[:, None])
    launch = _reader(kv_format, width > LATENT_DIM)
    launch((cdiv(count, _READ_BLOCK),), cache, out, out.stride(0), count)


@cache
def _slot_mapper(page_size: int) -> Launcher:
    return Launcher(mla_positions_to_slots, PAGE_SIZE=page_size, BLOCK=_SLOTS_BLOCK)


def positions_to_slots(
    positions: torch.Tensor,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    page_size: int,
    out: torch.Tensor,
) -> None:
    tokens, topk = positions.shape
    _slot_mapper(page_size)(
        (tokens, cdiv(topk, _SLOTS_BLOCK)), positions, block_table, request_ids, out,
        topk, *block_table.shape, *positions.stride(), *block_table.stride(),
        request_ids.stride(0), out.stride(0),
    )  # fmt: skip
