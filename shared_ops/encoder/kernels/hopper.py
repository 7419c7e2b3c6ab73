"""Encoder attention on sm90, in Gluon: one launch, whose blocks stay until all is done.

In each block one warpgroup loads and up to three attend, so that one's softmax runs beside
another's matrix products. No length has to reach the host.
"""

from functools import cache

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from shared_ops.encoder.kernels.hopper_attend import QUERIES, attend_jobs
from shared_ops.encoder.kernels.hopper_load import FIELDS, Channel, Source, load_jobs
from shared_ops.encoder.kernels.hopper_ring import THREADS, allocate
from shared_ops.encoder.kernels.operands import UNSPECIALIZED, kernel_arguments
from shared_ops.encoder.kernels.tuning import Pipeline, choose_pipeline, split_head
from shared_ops.encoder.problem import Problem
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.gluon_helpers import before_specializing
from shared_ops.runtime.launch import Launcher
from shared_ops.runtime.triton_helpers import LOG2_E

_NOTES_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_REGISTERS_A_LANE = 512  # a multiprocessor's, shared among its warpgroups


@gluon.jit(**UNSPECIALIZED)
def _encoder_attention_hopper(
    q_ptr, k_ptr, v_ptr, out_ptr, q_offsets_ptr, k_offsets_ptr,
    q_batch_stride: gl.int64, q_row_stride, q_head_stride: gl.int64,
    k_batch_stride: gl.int64, k_row_stride, k_head_stride: gl.int64,
    v_batch_stride: gl.int64, v_row_stride, v_head_stride: gl.int64,
    segments, queries, keys, scale,
    HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, MAIN: gl.constexpr,
    REST: gl.constexpr, WARPGROUPS: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
):  # fmt: skip
    """Without offsets, each batch entry is one segment."""
    dtype: gl.constexpr = q_ptr.dtype.element_ty
    Q_SLOTS: gl.constexpr = STAGES if WARPGROUPS == 1 else 2 * WARPGROUPS
    channel = Channel(
        allocate(dtype, Q_SLOTS, QUERIES, MAIN, REST, THREADS + 1, 1),  # the note arrives too
        allocate(dtype, STAGES, BLOCK_K, MAIN, REST, THREADS, WARPGROUPS),
        allocate(dtype, STAGES, BLOCK_K, MAIN, REST, THREADS, WARPGROUPS),
        gl.allocate_shared_memory(gl.int64, [Q_SLOTS * FIELDS, 1], _NOTES_LAYOUT),
    )
    q = Source(q_ptr, q_batch_stride, q_row_stride, q_head_stride)
    k = Source(k_ptr, k_batch_stride, k_row_stride, k_head_stride)
    v = Source(v_ptr, v_batch_stride, v_row_stride, v_head_stride)
    scale *= LOG2_E
    before_specializing()
    gl.warp_specialize(
        [
            (load_jobs, (
                channel, q, k, v, q_offsets_ptr, k_offsets_ptr, segments, queries, keys,
                HEADS, GROUP, D, WARPGROUPS,
            )),
            (attend_jobs, (channel, out_ptr, scale, 0, HEADS, D, WARPGROUPS)),
            (attend_jobs, (channel, out_ptr, scale, 1, HEADS, D, WARPGROUPS)),
            (attend_jobs, (channel, out_ptr, scale, 2, HEADS, D, WARPGROUPS)),
        ][: WARPGROUPS + 1],
        [4, 4, 4][:WARPGROUPS],
        [REGISTERS, REGISTERS, REGISTERS][:WARPGROUPS],
    )  # fmt: skip


@cache
def _launcher(heads: int, group: int, head_size: int, pipeline: Pipeline) -> Launcher:
    main, rest = split_head(head_size)
    resident_warpgroups = pipeline.blocks * (pipeline.warpgroups + 1)
    return Launcher(
        _encoder_attention_hopper,
        HEADS=heads, GROUP=group, D=head_size, MAIN=main, REST=rest,
        WARPGROUPS=pipeline.warpgroups, BLOCK_K=pipeline.keys, STAGES=pipeline.stages,
        REGISTERS=pipeline.registers,
        num_warps=4, maxnreg=_REGISTERS_A_LANE // resident_warpgroups // 8 * 8,
    )  # fmt: skip


def attend(problem: Problem) -> None:
    q, k = problem.q, problem.k
    arguments, _ = kernel_arguments(problem, aligned=True)
    heads, head_size = q.shape[-2:]
    pipeline = choose_pipeline(head_size, problem.longest)
    launch = _launcher(heads, heads // k.shape[-2], head_size, pipeline)
    launch((gpu_of(q.device).multiprocessors * pipeline.blocks,), *arguments)
