"""The `hopper` backend: choosing an sm90 kernel and the producer for the cache's format."""

from functools import cache

import torch

from shared_ops.formats import FP8_DS_MLA, FP8_DS_MLA_POW2, FP8_NOPE, PLAIN
from shared_ops.runtime.gluon_helpers import wait_for_previous_kernel
from shared_ops.sparse_mla import tuning
from shared_ops.sparse_mla.call import AttentionCall
from shared_ops.sparse_mla.kernels.hopper_few_heads import sparse_mla_few_heads
from shared_ops.sparse_mla.kernels.hopper_gather import gather_plain
from shared_ops.sparse_mla.kernels.hopper_gather_fp8 import gather_fp8_ds_mla
from shared_ops.sparse_mla.kernels.hopper_many_heads import sparse_mla_many_heads
from shared_ops.sparse_mla.portable import Plan, Problem

_PRODUCERS = {
    PLAIN: gather_plain,
    **dict.fromkeys((FP8_DS_MLA, FP8_DS_MLA_POW2, FP8_NOPE), gather_fp8_ds_mla),
}


@cache
def _plans(problem: Problem) -> tuple[Plan, Plan | None]:
    """The usual plan, and any that suits long batches better."""

    def plan(tiling: tuning.Tiling) -> Plan:
        return Plan(
            sparse_mla_many_heads if tiling.heads == 64 else sparse_mla_few_heads,
            problem,
            tiling,
            early_merge=wait_for_previous_kernel,
            GATHER=_PRODUCERS[problem.kv_format],
            **tuning.hopper_resources(tiling, problem.scaled),
        )

    paired = tuning.paired_tiling(problem.heads, problem.scaled)
    return plan(tuning.hopper_tiling(problem.heads, problem.scaled)), paired and plan(paired)


def attention(call: AttentionCall) -> None:
    q = call.q
    if (q.data_ptr() | q.stride(0) | q.stride(1)) & 15:  # asynchronous copies move 16 bytes
        call = call._replace(q=q.clone(memory_format=torch.contiguous_format))
    plan, paired = _plans(Problem.of(call))
    if paired and not call.batch_invariant:
        plan, other = (paired, plan) if paired.is_long(len(q)) else (plan, paired)
        other.warm_up(call)
    plan.run(call)
