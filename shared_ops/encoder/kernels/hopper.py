"""Encoder attention for long segments on sm90, in Gluon.

One block stays on each multiprocessor. Its loading warpgroup walks the segments, takes every n-th
(query tile, head) and streams that job's Q, K and V through rings. The other warpgroups attend
with 64 queries each, so that one's softmax runs beside another's matrix products.
"""

from functools import cache

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from shared_ops.encoder.kernels import ring
from shared_ops.encoder.kernels.operands import UNSPECIALIZED, kernel_arguments, split_head
from shared_ops.encoder.kernels.portable import clamped_offset
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.launch import Launcher
from shared_ops.runtime.triton_helpers import LOG2_E

_ROWS = gl.constexpr(64)  # queries a warpgroup
_NO_MORE_JOBS = gl.constexpr(-1)
_SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.constexpr_function
def _product_layout(width):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def _post_job(
    q_ring, jobs, ticket, q_ptr, stride, out_row, rows, keys, D: gl.constexpr
):  # fmt: skip
    """Hand one warpgroup its queries, with a note of where they go and how many keys follow."""
    slot = ring.fill(q_ring, ticket, q_ptr, stride, rows, D)
    note = (out_row, rows, keys)
    for field in gl.static_range(3):
        jobs.index(3 * slot + field).store(gl.zeros([1], gl.int64, _SCALAR) + note[field])
    barrier()
    mbarrier.arrive(q_ring[2].index(slot))


@gluon.jit
def _read_job(jobs, slot, field: gl.constexpr):
    return gl.sum(jobs.index(3 * slot + field).load(_SCALAR), 0)


@gluon.jit
def _load_jobs(
    rings, jobs, pointers, q_offsets_ptr, k_offsets_ptr, strides, segments, queries, keys,
    HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, WARPGROUPS: gl.constexpr, NOLOAD: gl.constexpr
):  # fmt: skip
    q_ring, k_ring, v_ring = rings
    q_ptr, k_ptr, v_ptr = pointers
    q_batch, q_row, q_head, k_batch, k_row, k_head, v_batch, v_row, v_head = strides
    BLOCK_Q: gl.constexpr = WARPGROUPS * _ROWS
    BLOCK_K: gl.constexpr = k_ring[0].shape[1]
    job, q_ticket, kv_ticket = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)

    # Rows past the last offset are one more segment, without keys.
    for segment in range(segments if q_offsets_ptr is None else segments + 1):
        if q_offsets_ptr is None:
            entry, start, end, key_start, key_count = segment.to(gl.int64), 0, queries, 0, keys
        else:
            entry, following = gl.to_tensor(0).to(gl.int64), gl.minimum(segment + 1, segments)
            start = clamped_offset(q_offsets_ptr, segment, queries)
            end = clamped_offset(q_offsets_ptr, following, queries)
            end = gl.where(segment < segments, gl.maximum(end, start), queries)
            key_start = clamped_offset(k_offsets_ptr, segment, keys)
            key_count = gl.maximum(clamped_offset(k_offsets_ptr, following, keys) - key_start, 0)
        job_count = gl.cdiv(end - start, BLOCK_Q) * HEADS
        while job < job_count:
            head, row = job % HEADS, start + job // HEADS * BLOCK_Q
            for first in range(row, row + BLOCK_Q, _ROWS):
                q_at = entry * q_batch + head * q_head + first.to(gl.int64) * q_row
                out_row = (entry * queries + first) * HEADS + head
                _post_job(
                    q_ring, jobs, q_ticket, q_ptr + q_at * 8, q_row,
                    out_row, end - first, key_count, D,
                )  # fmt: skip
                q_ticket += 1
            # The ragged tile goes first, so that the attending loop needs no mask.
            count = key_count - gl.maximum(key_count - 1, 0) // BLOCK_K * BLOCK_K
            k_at = entry * k_batch + head // GROUP * k_head + key_start * k_row.to(gl.int64)
            v_at = entry * v_batch + head // GROUP * v_head + key_start * v_row.to(gl.int64)
            for _ in range(gl.cdiv(gl.maximum(key_count, 1), BLOCK_K)):
                if NOLOAD and kv_ticket > 8:
                    ring.skip(k_ring, kv_ticket)
                    ring.skip(v_ring, kv_ticket)
                else:
                    ring.fill(k_ring, kv_ticket, k_ptr + k_at * 8, k_row, count, D)
                    ring.fill(v_ring, kv_ticket, v_ptr + v_at * 8, v_row, count, D)
                k_at += count * k_row
                v_at += count * v_row
                count = BLOCK_K
                kv_ticket += 1
            job += gl.num_programs(0)
        job -= job_count

    for last in range(q_ticket, q_ticket + WARPGROUPS):
        _post_job(q_ring, jobs, last, q_ptr, 0, 0, 0, _NO_MORE_JOBS, D)


@gluon.constexpr_function
def _turn_instruction(action, warpgroup):
    return f"bar.{action} {8 + warpgroup}, 256; mov.b32 $0, 0;"


@gluon.jit
def _turn(ACTION: gl.constexpr, WARPGROUP: gl.constexpr):
    gl.inline_asm_elementwise(_turn_instruction(ACTION, WARPGROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def _start_logits(q, k_ring, k_slot, D: gl.constexpr):
    BLOCK_K: gl.constexpr = k_ring[0].shape[1]
    logits = gl.zeros([_ROWS, BLOCK_K], gl.float32, _product_layout(BLOCK_K))
    for part in gl.static_range(2 if k_ring[0].shape[2] < D else 1):
        k = k_ring[part].index(k_slot).permute((1, 0))
        logits = warpgroup_mma(q[part], k, logits, use_acc=part > 0, is_async=True)
    return logits


@gluon.jit
def _start_product(weights, v, total):
    operand: gl.constexpr = gl.DotOperandLayout(0, _product_layout(v.shape[1]), 2)
    weights = gl.convert_layout(weights, operand, assert_trivial=True)
    return warpgroup_mma(weights, v, total, is_async=True)


@gluon.jit
def _start_values(weights, v_ring, slot, main, rest, D: gl.constexpr):
    main = _start_product(weights, v_ring[0].index(slot), main)
    if v_ring[0].shape[2] < D:
        rest = _start_product(weights, v_ring[1].index(slot), rest)
    return main, rest


@gluon.jit
def _scaled(tile, factors):
    layout: gl.constexpr = gl.SliceLayout(1, tile.type.layout)
    return tile * gl.convert_layout(factors, layout, assert_trivial=True)[:, None]


@gluon.jit
def _store(ptr, stride, rows, tile, FIRST: gl.constexpr, D: gl.constexpr):
    layout: gl.constexpr = ring.row_layout(tile.shape[1])
    row = gl.arange(0, _ROWS, gl.SliceLayout(1, layout))[:, None]
    column = FIRST + gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]
    tile = gl.convert_layout(tile.to(ptr.dtype.element_ty), layout)
    gl.store(ptr + (row * stride + column), tile, (row < rows) & (column < D))


@gluon.jit
def _attend(
    rings,
    q_slot,
    first_ticket,
    end_ticket,
    keys,
    scale,
    D: gl.constexpr,
    MODE: gl.constexpr,
    ME: gl.constexpr,
    NEXT: gl.constexpr,
):
    """One job's result, as its main and remaining columns."""
    q_ring, k_ring, v_ring = rings
    dtype: gl.constexpr = q_ring[0].dtype
    BLOCK_K: gl.constexpr = k_ring[0].shape[1]
    MAIN: gl.constexpr = v_ring[0].shape[2]
    REST: gl.constexpr = v_ring[1].shape[2]
    SPLIT: gl.constexpr = MAIN < D

    FENCE: gl.constexpr = MODE // 10 % 10 == 0
    TURN: gl.constexpr = MODE // 100 % 10
    QREG: gl.constexpr = MODE // 10000
    OVERLAP: gl.constexpr = MODE % 10
    if QREG:
        QL: gl.constexpr = gl.DotOperandLayout(0, _product_layout(BLOCK_K), 2)
        q = (q_ring[0].index(q_slot).load(QL), q_ring[1].index(q_slot).load(QL))
    else:
        q = (q_ring[0].index(q_slot), q_ring[1].index(q_slot))
    k_slot = ring.take(k_ring, first_ticket)
    fence_async_shared()
    logits = warpgroup_mma_wait(0, [_start_logits(q, k_ring, k_slot, D)])
    ring.release(k_ring, k_slot)
    column = gl.arange(0, BLOCK_K, gl.SliceLayout(0, _product_layout(BLOCK_K)))[None, :]
    ragged = keys - (end_ticket - first_ticket - 1) * BLOCK_K
    logits = gl.where(column < ragged, logits, -float("inf"))
    peak = gl.where(keys > 0, gl.max(logits, 1) * scale, 0.0)  # [64], in base 2
    exponentials = gl.exp2(logits * scale - peak[:, None])
    total = gl.sum(exponentials, 1)
    weights = exponentials.to(dtype)
    main = gl.zeros([_ROWS, MAIN], gl.float32, _product_layout(MAIN))
    rest = gl.zeros([_ROWS, REST], gl.float32, _product_layout(REST))

    v_slot = ring.take(v_ring, first_ticket)
    for ticket in range(first_ticket + 1, end_ticket):
        k_slot = ring.take(k_ring, ticket)
        if FENCE:
            fence_async_shared()
        if TURN == 1 or TURN == 3 or TURN == 4:
            _turn("sync", ME)
        if OVERLAP == 1:
            pending = _start_logits(q, k_ring, k_slot, D)
            new_main, new_rest = _start_values(weights, v_ring, v_slot, main, rest, D)
            if TURN == 1:
                _turn("arrive", NEXT)
            logits = warpgroup_mma_wait(2 if SPLIT else 1, [pending])
        else:
            new_main, new_rest = _start_values(weights, v_ring, v_slot, main, rest, D)
            if TURN == 4:
                _turn("arrive", NEXT)
            if OVERLAP == 0:
                if SPLIT:
                    main, rest = warpgroup_mma_wait(0, [new_main, new_rest])
                else:
                    main = warpgroup_mma_wait(0, [new_main])
                if TURN == 3:
                    _turn("arrive", NEXT)
                pending = _start_logits(q, k_ring, k_slot, D)
                if TURN == 1:
                    _turn("arrive", NEXT)
                logits = warpgroup_mma_wait(0, [pending])
            else:
                pending = _start_logits(q, k_ring, k_slot, D)
                if SPLIT:
                    main, rest, logits = warpgroup_mma_wait(0, [new_main, new_rest, pending])
                else:
                    main, logits = warpgroup_mma_wait(0, [new_main, pending])
            ring.release(k_ring, k_slot)
            mbarrier.arrive(v_ring[3].index(v_slot))
        if TURN == 2:
            _turn("sync", ME)
        new_peak = gl.maximum(peak, gl.max(logits, 1) * scale)
        decay = gl.exp2(peak - new_peak)
        peak = new_peak
        exponentials = gl.exp2(logits * scale - peak[:, None])
        total = total * decay + gl.sum(exponentials, 1)
        next_slot = ring.take(v_ring, ticket)
        if TURN == 2:
            _turn("arrive", NEXT)
        if OVERLAP == 1:
            if SPLIT:
                main, rest = warpgroup_mma_wait(0, [new_main, new_rest])
            else:
                main = warpgroup_mma_wait(0, [new_main])
            ring.release(k_ring, k_slot)
            mbarrier.arrive(v_ring[3].index(v_slot))
        v_slot = next_slot
        weights = exponentials.to(dtype)
        main = _scaled(main, decay)
        if SPLIT:
            rest = _scaled(rest, decay)

    fence_async_shared()
    new_main, new_rest = _start_values(weights, v_ring, v_slot, main, rest, D)
    if SPLIT:
        main, rest = warpgroup_mma_wait(0, [new_main, new_rest])
    else:
        main = warpgroup_mma_wait(0, [new_main])
    ring.release(v_ring, v_slot)
    inverse = gl.where(keys > 0, 1 / total, 0.0)
    return _scaled(main, inverse), _scaled(rest, inverse)


@gluon.jit
def _attend_jobs(
    rings, jobs, out_ptr, scale, INDEX: gl.constexpr, HEADS: gl.constexpr, D: gl.constexpr,
    WARPGROUPS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    q_ring, k_ring, v_ring = rings
    TURN: gl.constexpr = OVERLAP // 100 % 10 > 0
    NEXT: gl.constexpr = (INDEX + 1) % WARPGROUPS
    if TURN and NEXT == 0:
        _turn("arrive", NEXT)
    q_ticket, kv_ticket = gl.to_tensor(INDEX), gl.to_tensor(0)
    q_slot = ring.take(q_ring, q_ticket)
    keys = _read_job(jobs, q_slot, 2).to(gl.int32)
    while keys != _NO_MORE_JOBS:
        end_ticket = kv_ticket + gl.cdiv(gl.maximum(keys, 1), k_ring[0].shape[1])
        if _read_job(jobs, q_slot, 1) > 0:
            main, rest = _attend(
                rings, q_slot, kv_ticket, end_ticket, keys, scale, D, OVERLAP, INDEX, NEXT
            )
            job_ptr = out_ptr + _read_job(jobs, q_slot, 0) * D
            rows = _read_job(jobs, q_slot, 1).to(gl.int32)
            _store(job_ptr, HEADS * D, rows, main, 0, D)
            if main.shape[1] < D:
                _store(job_ptr, HEADS * D, rows, rest, main.shape[1], D)
        else:  # the segment ends before this warpgroup's rows
            for ticket in range(kv_ticket, end_ticket):
                ring.release(k_ring, ring.take(k_ring, ticket))
                if TURN and ticket > kv_ticket:
                    _turn("sync", INDEX)
                    _turn("arrive", NEXT)
                ring.release(v_ring, ring.take(v_ring, ticket))
        ring.release(q_ring, q_slot)
        q_ticket, kv_ticket = q_ticket + WARPGROUPS, end_ticket
        q_slot = ring.take(q_ring, q_ticket)
        keys = _read_job(jobs, q_slot, 2).to(gl.int32)
    if TURN and INDEX == 0:
        _turn("sync", INDEX)


@gluon.jit(**UNSPECIALIZED)
def _encoder_attention_hopper(
    q_ptr, k_ptr, v_ptr, out_ptr, q_offsets_ptr, k_offsets_ptr,
    q_batch_stride: gl.int64, q_row_stride, q_head_stride: gl.int64,
    k_batch_stride: gl.int64, k_row_stride, k_head_stride: gl.int64,
    v_batch_stride: gl.int64, v_row_stride, v_head_stride: gl.int64,
    segments, queries, keys, scale,
    HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr, MAIN: gl.constexpr,
    REST: gl.constexpr, WARPGROUPS: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr,
    REGISTERS: gl.constexpr, OVERLAP: gl.constexpr,
):  # fmt: skip
    """Strides count 8 elements. Without offsets, each batch entry is one segment."""
    dtype: gl.constexpr = q_ptr.dtype.element_ty
    THREADS: gl.constexpr = ring.WARPGROUP_THREADS
    rings = (
        ring.allocate(dtype, 2 * WARPGROUPS, _ROWS, MAIN, REST, THREADS + 1, 1),
        ring.allocate(dtype, STAGES, BLOCK_K, MAIN, REST, THREADS, WARPGROUPS),
        ring.allocate(dtype, STAGES, BLOCK_K, MAIN, REST, THREADS, WARPGROUPS),
    )
    jobs = gl.allocate_shared_memory(gl.int64, [6 * WARPGROUPS, 1], mbarrier.MBarrierLayout())
    strides = (
        q_batch_stride, q_row_stride, q_head_stride, k_batch_stride, k_row_stride, k_head_stride,
        v_batch_stride, v_row_stride, v_head_stride,
    )  # fmt: skip
    scale *= LOG2_E
    if WARPGROUPS == 1:
        gl.warp_specialize([
            (_load_jobs, (rings, jobs, (q_ptr, k_ptr, v_ptr), q_offsets_ptr, k_offsets_ptr, strides, segments, queries, keys, HEADS, GROUP, D, WARPGROUPS, OVERLAP // 1000 % 10)),
            (_attend_jobs, (rings, jobs, out_ptr, scale, 0, HEADS, D, WARPGROUPS, OVERLAP)),
        ], [4], [REGISTERS])  # fmt: skip
    elif WARPGROUPS == 2:
        gl.warp_specialize([
            (_load_jobs, (rings, jobs, (q_ptr, k_ptr, v_ptr), q_offsets_ptr, k_offsets_ptr, strides, segments, queries, keys, HEADS, GROUP, D, WARPGROUPS, OVERLAP // 1000 % 10)),
            (_attend_jobs, (rings, jobs, out_ptr, scale, 0, HEADS, D, WARPGROUPS, OVERLAP)),
            (_attend_jobs, (rings, jobs, out_ptr, scale, 1, HEADS, D, WARPGROUPS, OVERLAP)),
        ], [4, 4], [REGISTERS, REGISTERS])  # fmt: skip
    elif WARPGROUPS == 3:
        gl.warp_specialize([
            (_load_jobs, (rings, jobs, (q_ptr, k_ptr, v_ptr), q_offsets_ptr, k_offsets_ptr, strides, segments, queries, keys, HEADS, GROUP, D, WARPGROUPS, OVERLAP // 1000 % 10)),
            (_attend_jobs, (rings, jobs, out_ptr, scale, 0, HEADS, D, WARPGROUPS, OVERLAP)),
            (_attend_jobs, (rings, jobs, out_ptr, scale, 1, HEADS, D, WARPGROUPS, OVERLAP)),
            (_attend_jobs, (rings, jobs, out_ptr, scale, 2, HEADS, D, WARPGROUPS, OVERLAP)),
        ], [4, 4, 4], [REGISTERS, REGISTERS, REGISTERS])  # fmt: skip


def _blocks(variant):
    return 1 if variant[0] > 1 else 2 if variant[3] > 128 else 3


@cache
def _launcher(heads: int, group: int, head_size: int, variant=(3, 128, 3, 160, 1)) -> Launcher:
    main, rest = split_head(head_size)
    warpgroups, block_k, stages, registers, overlap = variant
    return Launcher(
        _encoder_attention_hopper,
        HEADS=heads, GROUP=group, D=head_size, MAIN=main, REST=rest, WARPGROUPS=warpgroups,
        BLOCK_K=block_k, STAGES=stages, REGISTERS=registers, OVERLAP=overlap,
        num_warps=4, maxnreg=512 // (warpgroups + 1) // _blocks(variant) // 8 * 8,
    )  # fmt: skip


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    longest: int,
    scale: float,
    **variant,
) -> None:
    arguments, _ = kernel_arguments(q, k, v, out, cu_seqlens, cu_seqlens_k, aligned=True)
    heads, head_size = q.shape[-2:]
    variant = variant or {
        "variant": (1, 64, 2, 168, 0)
        if longest <= 64
        else (3, 128, 3, 144, 0)
        if head_size <= 80
        else (2, 128, 2, 216, 1)
    }
    launch = _launcher(heads, heads // k.shape[-2], head_size, **variant)
    launch((gpu_of(q.device).multiprocessors * _blocks(variant["variant"]),), *arguments, scale)
