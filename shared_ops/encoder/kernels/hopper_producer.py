"""The producer warpgroup: it walks the segments, and streams this block's jobs through the rings.

With each consumer's 64 queries goes a header, which tells that consumer about the job.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from shared_ops.encoder.kernels.common import clamped_offset, window_keys
from shared_ops.encoder.kernels.hopper_ring import fill
from shared_ops.runtime.gluon_helpers import FLAT_LAYOUT
from shared_ops.runtime.pipeline import acquire, commit_stores

# A header's fields: the first row of `out` as [tokens · heads, D], the queries left in the
# segment, the job's keys and, only with a window, the origin of `window_keys`.
OUT_ROW, ROWS, KEYS, ORIGIN = (gl.constexpr(field) for field in range(4))
NO_MORE_JOBS = gl.constexpr(-1)  # in place of KEYS


class Source(NamedTuple):
    ptr: Any
    batch_stride: Any
    row_stride: Any
    head_stride: Any


class Rings(NamedTuple):
    q: Any
    k: Any
    v: Any
    headers: Any


@gluon.jit
def read_header(rings, stage, FIELD: gl.constexpr):
    FIELDS: gl.constexpr = rings.headers.shape[0] // rings.q.main.shape[0]
    return gl.sum(rings.headers.index(FIELDS * stage + FIELD).load(FLAT_LAYOUT), 0)


@gluon.jit
def key_tiles(rings, keys):
    """A segment without keys still gets one tile, of zeros."""
    return gl.cdiv(gl.maximum(keys, 1), rings.k.main.shape[1])


@gluon.jit
def _start(source, entry, row, head):
    row_start = row * source.row_stride.to(gl.int64)
    return entry * source.batch_stride + row_start + head * source.head_stride


@gluon.jit
def _post_queries(rings, step, q, start, header, D: gl.constexpr):
    FIELDS: gl.constexpr = rings.headers.shape[0] // rings.q.main.shape[0]
    stage = acquire(rings.q.pipeline, step)
    for field in gl.static_range(FIELDS):
        value = gl.zeros([1], gl.int64, FLAT_LAYOUT) + header[field]
        rings.headers.index(FIELDS * stage + field).store(value)
    fill(rings.q, stage, q.ptr, start, q.row_stride, header[ROWS], D)
    commit_stores(rings.q.pipeline, stage)


@gluon.jit
def produce(
    rings, q, k, v, q_offsets_ptr, k_offsets_ptr, segments, queries, keys, left, right,
    HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, CONSUMERS: gl.constexpr,
):  # fmt: skip
    QUERIES: gl.constexpr = rings.q.main.shape[1]
    BLOCK_Q: gl.constexpr = CONSUMERS * QUERIES
    BLOCK_K: gl.constexpr = rings.k.main.shape[1]
    job, q_step, kv_step = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)

    # Rows past the last offset are one more segment, without keys.
    for segment in range(segments if q_offsets_ptr is None else segments + 1):
        if q_offsets_ptr is None:
            entry = gl.cast(segment, gl.int64)
            start, end, key_start, key_count = 0, queries, 0, keys
        else:
            entry, following = gl.cast(0, gl.int64), gl.minimum(segment + 1, segments)
            start = clamped_offset(q_offsets_ptr, segment, queries)
            end = clamped_offset(q_offsets_ptr, following, queries)
            end = gl.where(segment < segments, gl.maximum(end, start), queries)
            key_start = clamped_offset(k_offsets_ptr, segment, keys)
            key_count = gl.maximum(clamped_offset(k_offsets_ptr, following, keys) - key_start, 0)
        job_count = gl.cdiv(end - start, BLOCK_Q) * HEADS
        while job < job_count:
            head, row = job % HEADS, start + job // HEADS * BLOCK_Q
            first_key, job_keys, origin = key_start, key_count, 0
            if left is not None:
                skipped, job_keys, origin = window_keys(end - row, key_count, left, right, BLOCK_Q)
                first_key += skipped
            for first in range(row, row + BLOCK_Q, QUERIES):
                out_row = (entry * queries + first) * HEADS + head
                header = (out_row, end - first, job_keys, origin + first - row)
                _post_queries(rings, q_step, q, _start(q, entry, first, head), header, D)
                q_step += 1
            # The ragged tile goes first, so that the consumers' loop needs no mask.
            tiles = key_tiles(rings, job_keys)
            rows = job_keys - (tiles - 1) * BLOCK_K
            k_start = _start(k, entry, first_key, head // GROUP)
            v_start = _start(v, entry, first_key, head // GROUP)
            for _ in range(tiles):
                stage = acquire(rings.k.pipeline, kv_step)
                fill(rings.k, stage, k.ptr, k_start, k.row_stride, rows, D)
                stage = acquire(rings.v.pipeline, kv_step)
                fill(rings.v, stage, v.ptr, v_start, v.row_stride, rows, D)
                k_start += rows * k.row_stride
                v_start += rows * v.row_stride
                rows = BLOCK_K
                kv_step += 1
            job += gl.num_programs(0)
        job -= job_count

    for last in range(q_step, q_step + CONSUMERS):
        _post_queries(rings, last, q, 0, (0, 0, NO_MORE_JOBS, 0), D)
