"""The `ampere` backend: plain rows, from sm80 on. Importing this module imports Gluon."""

from functools import cache

from shared_ops.runtime.devices import gpu_of
from shared_ops.sparse_mla import tuning
from shared_ops.sparse_mla.call import AttentionCall
from shared_ops.sparse_mla.kernels.ampere import sparse_mla_ampere
from shared_ops.sparse_mla.portable import Plan, Problem


@cache
def _plan(problem: Problem) -> Plan:
    tiling = tuning.ampere_tiling(gpu_of(problem.device), problem.heads)
    return Plan(
        sparse_mla_ampere,
        problem,
        tiling,
        HAS_EXTRA=problem.two_caches,
        BLOCK_H=tiling.heads,
        STAGES=tiling.stages,
        **({} if problem.two_caches else {"extra": None}),
    )


def attention(call: AttentionCall) -> None:
    _plan(Problem.of(call)).run(call)
