"""Choosing between the two sm90 kernels."""

from functools import cache

import torch

from shared_ops.sparse_mla.call import AttentionCall
from shared_ops.sparse_mla.kernels.hopper_narrow import sparse_mla_narrow
from shared_ops.sparse_mla.kernels.hopper_wide import sparse_mla_wide
from shared_ops.sparse_mla.launch import Plan, problem_of
from shared_ops.sparse_mla.tuning import Tiling


@cache
def _plan(
    device: torch.device, heads: int, has_rope: bool, fp8: bool, d_v: int, page_size: int
) -> Plan:
    constants = {"HAS_ROPE": has_rope, "FP8": fp8, "D_V": d_v, "PAGE_SIZE": page_size}
    if heads > 32:
        return Plan(
            sparse_mla_wide,
            Tiling(64, 64, 4, 2, 1),
            device,
            True,
            FOLLOW_REGISTERS=176 if fp8 else 184,
            GATHER_REGISTERS=112 if fp8 else 72,
            **constants,
        )
    tiling = Tiling(16 if heads <= 16 else 32, 64, 4, 2, 1)
    return Plan(
        sparse_mla_narrow, tiling, device, True,
        BLOCK_H=tiling.heads, GATHER_WARPS=8 if fp8 else 4, **constants,
    )  # fmt: skip


def attention(call: AttentionCall) -> None:
    q = call.q
    if (q.data_ptr() | q.stride(0) | q.stride(1)) & 15:  # asynchronous copies move 16 bytes
        call = call._replace(q=q.clone(memory_format=torch.contiguous_format))
    _plan(*problem_of(call)).run(call)
