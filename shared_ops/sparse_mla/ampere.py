"""The `ampere` backend: plain and fp8 rows, from sm80 on. Importing this module imports Gluon."""

from functools import cache
from typing import Any

from shared_ops.runtime.devices import gpu_of
from shared_ops.sparse_mla import tuning
from shared_ops.sparse_mla.call import AttentionCall
from shared_ops.sparse_mla.kernels.ampere import sparse_mla_ampere
from shared_ops.sparse_mla.kernels.ampere_fp8 import sparse_mla_ampere_fp8
from shared_ops.sparse_mla.portable import Plan, Problem
from shared_ops.sparse_mla.sharing import SharedGathers


@cache
def _plans(problem: Problem) -> tuple[Plan, SharedGathers | None]:
    def plan(tiling: tuning.Tiling, **constants: Any) -> Plan:
        constants |= {"BLOCK_H": tiling.heads, "STAGES": tiling.stages}
        return Plan(sparse_mla_ampere, problem, tiling, **constants)

    gpu = gpu_of(problem.device)
    grouping = tuning.ampere_grouping(gpu, problem.heads)
    usual = plan(tuning.ampere_tiling(gpu, problem.heads, problem.two_caches))
    return usual, grouping and SharedGathers(grouping, plan)


@cache
def _fp8_plan(problem: Problem) -> Plan:
    tiling = tuning.ampere_fp8_tiling(problem.heads)
    return Plan(sparse_mla_ampere_fp8, problem, tiling, BLOCK_H=tiling.heads, STAGES=tiling.stages)


def attention(call: AttentionCall) -> None:
    problem = Problem.of(call)
    if problem.scaled:
        _fp8_plan(problem).run(call)
        return
    plan, shared = _plans(problem)
    plan.run(shared.run(call) if shared else call)
