"""The loading warpgroup: it walks the segments, and streams every n-th job through the rings.

A job is one head of one tile of queries, of which each attending warpgroup gets 64.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from shared_ops.encoder.kernels.hopper_ring import claim, fill
from shared_ops.encoder.kernels.portable import clamped_offset
from shared_ops.runtime.gluon_helpers import signal

# Beside each slot of queries is a note with these fields.
OUT_ROW, ROWS, KEYS, FIELDS = (gl.constexpr(field) for field in range(4))
NO_MORE_JOBS = gl.constexpr(-1)  # in place of KEYS
_SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Source(NamedTuple):
    ptr: Any
    batch_stride: Any
    row_stride: Any
    head_stride: Any


class Channel(NamedTuple):
    q: Any
    k: Any
    v: Any
    notes: Any


@gluon.jit
def read_note(channel, slot, FIELD: gl.constexpr):
    return gl.sum(channel.notes.index(FIELDS * slot + FIELD).load(_SCALAR), 0)


@gluon.jit
def key_tiles(channel, keys):
    """A segment without keys still gets one tile, of zeros."""
    return gl.cdiv(gl.maximum(keys, 1), channel.k.main.shape[1])


@gluon.jit
def _start(source, entry, row, head):
    row_start = row * source.row_stride.to(gl.int64)
    return entry * source.batch_stride + row_start + head * source.head_stride


@gluon.jit
def _post_queries(channel, ticket, q, start, note, D: gl.constexpr):
    slot = claim(channel.q, ticket)
    for field in gl.static_range(FIELDS):
        value = gl.zeros([1], gl.int64, _SCALAR) + note[field]
        channel.notes.index(FIELDS * slot + field).store(value)
    fill(channel.q, slot, q.ptr, start, q.row_stride, note[ROWS], D)
    signal(channel.q.full.index(slot))


@gluon.jit
def load_jobs(
    channel, q, k, v, q_offsets_ptr, k_offsets_ptr, segments, queries, keys,
    HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, WARPGROUPS: gl.constexpr,
):  # fmt: skip
    SHARE: gl.constexpr = channel.q.main.shape[1]
    BLOCK_Q: gl.constexpr = WARPGROUPS * SHARE
    BLOCK_K: gl.constexpr = channel.k.main.shape[1]
    job, q_ticket, kv_ticket = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)

    # Rows past the last offset are one more segment, without keys.
    for segment in range(segments if q_offsets_ptr is None else segments + 1):
        if q_offsets_ptr is None:
            entry, start, end, key_start, key_count = (
                gl.cast(segment, gl.int64),
                0,
                queries,
                0,
                keys,
            )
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
            for first in range(row, row + BLOCK_Q, SHARE):
                note = ((entry * queries + first) * HEADS + head, end - first, key_count)
                _post_queries(channel, q_ticket, q, _start(q, entry, first, head), note, D)
                q_ticket += 1
            # The ragged tile goes first, so that the attending loop needs no mask.
            tiles = key_tiles(channel, key_count)
            rows = key_count - (tiles - 1) * BLOCK_K
            k_start = _start(k, entry, key_start, head // GROUP)
            v_start = _start(v, entry, key_start, head // GROUP)
            for _ in range(tiles):
                fill(channel.k, claim(channel.k, kv_ticket), k.ptr, k_start, k.row_stride, rows, D)
                fill(channel.v, claim(channel.v, kv_ticket), v.ptr, v_start, v.row_stride, rows, D)
                k_start += rows * k.row_stride
                v_start += rows * v.row_stride
                rows = BLOCK_K
                kv_ticket += 1
            job += gl.num_programs(0)
        job -= job_count

    for last in range(q_ticket, q_ticket + WARPGROUPS):
        _post_queries(channel, last, q, 0, (0, 0, NO_MORE_JOBS), D)
