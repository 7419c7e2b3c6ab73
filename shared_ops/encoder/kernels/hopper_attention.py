"""Encoder attention on sm90: a persistent, warp-specialised kernel in Gluon.

A job is one head of one tile of queries. In each block, a producer warpgroup walks the segments and
streams every n-th job's queries, keys and values through three pipelines. Up to three consumer
warpgroups take 64 of the job's queries each and share its keys and values, so that one's softmax
runs beside another's matrix products. No length has to reach the host.

As in the portable kernel, a head of D columns is held as two tiles, MAIN and REST wide. With a
window, a job has only the keys that some of its queries see.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from shared_ops.encoder.kernels.common import UNSPECIALIZED, either_malformed, fill_with_nan
from shared_ops.encoder.kernels.hopper_consumer import QUERIES, consume
from shared_ops.encoder.kernels.hopper_producer import Rings, Source, produce
from shared_ops.encoder.kernels.hopper_ring import new_ring
from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.gluon_helpers import (
    FLAT_LAYOUT,
    THREADS,
    VECTOR_LAYOUT,
    before_specializing,
)
from shared_ops.runtime.triton_helpers import LOG2_E


@gluon.jit(**UNSPECIALIZED)
def hopper_encoder_attend(
    q_ptr, k_ptr, v_ptr, out_ptr, q_offsets_ptr, k_offsets_ptr, segments, queries, keys,
    q_batch_stride: gl.int64, q_row_stride, q_head_stride: gl.int64,
    k_batch_stride: gl.int64, k_row_stride, k_head_stride: gl.int64,
    v_batch_stride: gl.int64, v_row_stride, v_head_stride: gl.int64,
    scale, left, right, sinks_ptr,
    HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, MAIN: gl.constexpr,
    REST: gl.constexpr, CONSUMERS: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
):  # fmt: skip
    """Its arguments are those of the portable `encoder_attend`, with strides in 16 bytes."""
    if q_offsets_ptr is not None:
        lanes = gl.arange(0, 512, FLAT_LAYOUT)
        if either_malformed(q_offsets_ptr, k_offsets_ptr, segments, queries, keys, lanes):
            fill_with_nan(out_ptr, queries.to(gl.int64) * (HEADS * D), lanes)
            return
        barrier()  # the rings may reuse the shared memory that the warps summed through
    dtype: gl.constexpr = q_ptr.dtype.element_ty
    Q_STAGES: gl.constexpr = STAGES if CONSUMERS == 1 else 2 * CONSUMERS
    FIELDS: gl.constexpr = 3 if left is None else 4
    rings = Rings(
        new_ring(dtype, Q_STAGES, QUERIES, MAIN, REST, THREADS + 1, 1),  # the header arrives too
        new_ring(dtype, STAGES, BLOCK_K, MAIN, REST, THREADS, CONSUMERS),
        new_ring(dtype, STAGES, BLOCK_K, MAIN, REST, THREADS, CONSUMERS),
        gl.allocate_shared_memory(gl.int64, [Q_STAGES * FIELDS, 1], VECTOR_LAYOUT),
    )
    q = Source(q_ptr, q_batch_stride, q_row_stride, q_head_stride)
    k = Source(k_ptr, k_batch_stride, k_row_stride, k_head_stride)
    v = Source(v_ptr, v_batch_stride, v_row_stride, v_head_stride)
    scale *= LOG2_E
    before_specializing()
    gl.warp_specialize(
        [
            (produce, (
                rings, q, k, v, q_offsets_ptr, k_offsets_ptr, segments, queries, keys,
                left, right, HEADS, GROUP, D, CONSUMERS,
            )),
            (consume, (rings, out_ptr, scale, left, right, sinks_ptr, 0, HEADS, D, CONSUMERS)),
            (consume, (rings, out_ptr, scale, left, right, sinks_ptr, 1, HEADS, D, CONSUMERS)),
            (consume, (rings, out_ptr, scale, left, right, sinks_ptr, 2, HEADS, D, CONSUMERS)),
        ][: CONSUMERS + 1],
        [4, 4, 4][:CONSUMERS],
        [REGISTERS, REGISTERS, REGISTERS][:CONSUMERS],
    )  # fmt: skip
