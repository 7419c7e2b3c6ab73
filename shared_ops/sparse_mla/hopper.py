"""The `hopper` backend: choosing an sm90 kernel and the producer for the cache's format."""

from functools import cache
from typing import Any

import torch

from shared_ops.formats import FP8_DS_MLA, FP8_DS_MLA_POW2, FP8_DSV4, FP8_NOPE, PLAIN
from shared_ops.runtime.gluon_helpers import wait_for_previous_kernel
from shared_ops.sparse_mla import tuning
from shared_ops.sparse_mla.call import AttentionCall
from shared_ops.sparse_mla.kernels.hopper_few_heads import sparse_mla_few_heads
from shared_ops.sparse_mla.kernels.hopper_gather import gather_plain, gather_union
from shared_ops.sparse_mla.kernels.hopper_gather_dsv4 import gather_fp8_dsv4
from shared_ops.sparse_mla.kernels.hopper_gather_fp8 import gather_fp8_ds_mla
from shared_ops.sparse_mla.kernels.hopper_many_heads import sparse_mla_many_heads
from shared_ops.sparse_mla.portable import Plan, Problem
from shared_ops.sparse_mla.sharing import SharedGathers

_PRODUCERS = {
    PLAIN: gather_plain,
    **dict.fromkeys((FP8_DS_MLA, FP8_DS_MLA_POW2, FP8_NOPE), gather_fp8_ds_mla),
    FP8_DSV4: gather_fp8_dsv4,
}


class _ManyHeadsPlan(Plan):
    """Its programs can take several places of the grid's first axis, in turn."""

    def _start(self, grid: tuple[int, int], *arguments: Any) -> None:
        jobs, splits = grid
        if splits == 1:
            grid = tuning.hopper_programs(jobs, self._tiling, self._capacity), 1
        self._attend(grid, jobs, *arguments)


@cache
def _plans(problem: Problem) -> tuple[Plan, Plan | None, SharedGathers | None]:
    """The usual plan, any that suits long batches better, and any that shares their gathers."""
    gather = _PRODUCERS[problem.kv_format]
    row_scales = gather is gather_fp8_ds_mla  # which the consumers apply

    def plan(tiling: tuning.Tiling, **constants: Any) -> Plan:
        many_heads = tiling.heads == 64
        return (_ManyHeadsPlan if many_heads else Plan)(
            sparse_mla_many_heads if many_heads else sparse_mla_few_heads,
            problem,
            tiling,
            early_merge=wait_for_previous_kernel,
            GATHER=gather_union if "GROUP" in constants else gather,
            ROW_SCALES=row_scales,
            **tuning.hopper_resources(tiling, problem.scaled, row_scales),
            **constants,
        )

    for_long = tuning.long_batch_tiling(problem.heads, problem.scaled)
    usual = plan(tuning.hopper_tiling(problem.heads, problem.scaled))
    grouping = None if problem.scaled else tuning.hopper_grouping(problem.heads)
    return usual, for_long and plan(for_long), grouping and SharedGathers(grouping, plan)


def attention(call: AttentionCall) -> None:
    q = call.q
    if (q.data_ptr() | q.stride(0) | q.stride(1)) & 15:  # asynchronous copies move 16 bytes
        call = call._replace(q=q.clone(memory_format=torch.contiguous_format))
    plan, for_long, shared = _plans(Problem.of(call))
    if shared:
        call = shared.run(call)
    if for_long and not call.batch_invariant:
        plan, other = (for_long, plan) if for_long.is_long(len(q)) else (plan, for_long)
        other.warm_up(call)
    plan.run(call)
