"""Choosing between the two sm90 kernels."""

from functools import cache

import torch

from shared_ops.sparse_mla import tuning
from shared_ops.sparse_mla.call import AttentionCall
from shared_ops.sparse_mla.kernels.hopper_narrow import sparse_mla_narrow
from shared_ops.sparse_mla.kernels.hopper_wide import sparse_mla_wide
from shared_ops.sparse_mla.launch import Plan, problem_of


@cache
def _plans(
    device: torch.device, heads: int, has_rope: bool, fp8: bool, d_v: int, page_size: int
) -> tuple[Plan, Plan | None]:
    """The usual plan, and any that suits long batches better."""

    def plan(tiling: tuning.Tiling) -> Plan:
        return Plan(
            sparse_mla_wide if tiling.heads == 64 else sparse_mla_narrow,
            tiling,
            device,
            early_merge=True,
            HAS_ROPE=has_rope,
            FP8=fp8,
            D_V=d_v,
            PAGE_SIZE=page_size,
            **tuning.hopper_resources(tiling, fp8),
        )

    paired = tuning.paired_tiling(heads, fp8)
    return plan(tuning.hopper_tiling(heads, fp8)), plan(paired) if paired else None


def attention(call: AttentionCall) -> None:
    q = call.q
    if (q.data_ptr() | q.stride(0) | q.stride(1)) & 15:  # asynchronous copies move 16 bytes
        call = call._replace(q=q.clone(memory_format=torch.contiguous_format))
    plan, paired = _plans(*problem_of(call))
    if paired and not call.batch_invariant:
        plan, other = (paired, plan) if paired.is_long(len(q)) else (plan, paired)
        other.warm_up(call)
    plan.run(call)
