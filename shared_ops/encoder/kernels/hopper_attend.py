"""An attending warpgroup: the online softmax of 64 queries over their segment's keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from shared_ops.encoder.kernels.hopper_load import (
    KEYS,
    NO_MORE_JOBS,
    OUT_ROW,
    ROWS,
    key_tiles,
    read_note,
)
from shared_ops.encoder.kernels.hopper_ring import row_layout, take
from shared_ops.runtime.gluon_helpers import signal

QUERIES = gl.constexpr(64)


@gluon.constexpr_function
def _product_layout(width):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def _zeros(WIDTH: gl.constexpr):
    return gl.zeros([QUERIES, WIDTH], gl.float32, _product_layout(WIDTH))


@gluon.constexpr_function
def _turn_instruction(action, warpgroup):
    return f"bar.{action} {8 + warpgroup}, 256; mov.b32 $0, 0;"  # Triton keeps to lower barriers


@gluon.jit
def _turn(ACTION: gl.constexpr, INDEX: gl.constexpr, WARPGROUPS: gl.constexpr):
    """Taking the tensor cores in order keeps the warpgroups' softmaxes apart: 2% faster."""
    if WARPGROUPS > 1:
        instruction: gl.constexpr = _turn_instruction(ACTION, INDEX % WARPGROUPS)
        gl.inline_asm_elementwise(instruction, "=r", [], gl.int32, False, 1)


@gluon.jit
def _start_logits(channel, q_slot, k_slot, SPLIT: gl.constexpr):
    logits = _zeros(channel.k.main.shape[1])
    for part in gl.static_range(2 if SPLIT else 1):
        q, k = channel.q[part].index(q_slot), channel.k[part].index(k_slot).permute((1, 0))
        logits = warpgroup_mma(q, k, logits, use_acc=part > 0, is_async=True)
    return logits


@gluon.jit
def _start_product(weights, v, total):
    operand: gl.constexpr = gl.DotOperandLayout(0, _product_layout(v.shape[1]), 2)
    weights = gl.convert_layout(weights, operand, assert_trivial=True)
    return warpgroup_mma(weights, v, total, is_async=True)


@gluon.jit
def _add_values(main, rest, weights, ring, slot, SPLIT: gl.constexpr):
    pending = _start_product(weights, ring.main.index(slot), main)
    if SPLIT:
        pending_rest = _start_product(weights, ring.rest.index(slot), rest)
        main, rest = warpgroup_mma_wait(0, [pending, pending_rest])
    else:
        main = warpgroup_mma_wait(0, [pending])
    return main, rest


@gluon.jit
def _scaled(tile, factors):
    layout: gl.constexpr = gl.SliceLayout(1, tile.type.layout)
    return tile * gl.convert_layout(factors, layout, assert_trivial=True)[:, None]


@gluon.jit
def _store(ptr, stride, rows, tile, FIRST: gl.constexpr, D: gl.constexpr):
    layout: gl.constexpr = row_layout(tile.shape[1])
    row = gl.arange(0, QUERIES, gl.SliceLayout(1, layout))[:, None]
    column = FIRST + gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]
    tile = gl.convert_layout(tile.to(ptr.dtype.element_ty), layout)
    gl.store(ptr + (row * stride + column), tile, (row < rows) & (column < D))


@gluon.jit
def _attend(
    channel, q_slot, first_ticket, end_ticket, keys, scale,
    SPLIT: gl.constexpr, INDEX: gl.constexpr, WARPGROUPS: gl.constexpr,
):  # fmt: skip
    """One job's result, as its main and remaining columns."""
    dtype: gl.constexpr = channel.q.main.dtype
    BLOCK_K: gl.constexpr = channel.k.main.shape[1]

    k_slot = take(channel.k, first_ticket)
    fence_async_shared()
    logits = warpgroup_mma_wait(0, [_start_logits(channel, q_slot, k_slot, SPLIT)])
    signal(channel.k.empty.index(k_slot))
    column = gl.arange(0, BLOCK_K, gl.SliceLayout(0, _product_layout(BLOCK_K)))[None, :]
    ragged = keys - (end_ticket - first_ticket - 1) * BLOCK_K
    # column < ragged, with the thread's part on the right: the left is then constant, where
    # otherwise 32 registers would hold it.
    logits = gl.where((column & ~6) < ragged - (column & 6), logits, -float("inf"))
    peak = gl.where(keys > 0, gl.max(logits, 1) * scale, 0.0)  # [QUERIES], in base 2
    exponentials = gl.exp2(logits * scale - peak[:, None])
    total = gl.sum(exponentials, 1)
    main, rest = _zeros(channel.v.main.shape[2]), _zeros(channel.v.rest.shape[2])

    for ticket in range(first_ticket + 1, end_ticket):
        weights = exponentials.to(dtype)
        v_slot, k_slot = take(channel.v, ticket - 1), take(channel.k, ticket)
        fence_async_shared()
        _turn("sync", INDEX, WARPGROUPS)
        # The weights are spent before the next logits arrive: the registers cannot hold both.
        main, rest = _add_values(main, rest, weights, channel.v, v_slot, SPLIT)
        pending = _start_logits(channel, q_slot, k_slot, SPLIT)
        _turn("arrive", INDEX + 1, WARPGROUPS)
        logits = warpgroup_mma_wait(0, [pending])
        signal(channel.k.empty.index(k_slot))
        mbarrier.arrive(channel.v.empty.index(v_slot))

        new_peak = gl.maximum(peak, gl.max(logits, 1) * scale)
        decay = gl.exp2(peak - new_peak)
        peak = new_peak
        exponentials = gl.exp2(logits * scale - peak[:, None])
        total = total * decay + gl.sum(exponentials, 1)
        main = _scaled(main, decay)
        if SPLIT:
            rest = _scaled(rest, decay)

    weights = exponentials.to(dtype)
    v_slot = take(channel.v, end_ticket - 1)
    fence_async_shared()
    main, rest = _add_values(main, rest, weights, channel.v, v_slot, SPLIT)
    signal(channel.v.empty.index(v_slot))
    inverse = gl.where(keys > 0, 1 / total, 0.0)
    return _scaled(main, inverse), _scaled(rest, inverse)


@gluon.jit
def attend_jobs(
    channel, out_ptr, scale,
    INDEX: gl.constexpr, HEADS: gl.constexpr, D: gl.constexpr, WARPGROUPS: gl.constexpr,
):  # fmt: skip
    MAIN: gl.constexpr = channel.q.main.shape[2]
    SPLIT: gl.constexpr = MAIN < D
    if INDEX == WARPGROUPS - 1:
        _turn("arrive", INDEX + 1, WARPGROUPS)
    q_ticket, kv_ticket = gl.to_tensor(INDEX), gl.to_tensor(0)
    q_slot = take(channel.q, q_ticket)
    keys = read_note(channel, q_slot, KEYS).to(gl.int32)
    while keys != NO_MORE_JOBS:
        end_ticket = kv_ticket + key_tiles(channel, keys)
        rows = read_note(channel, q_slot, ROWS).to(gl.int32)
        if rows > 0:
            main, rest = _attend(
                channel, q_slot, kv_ticket, end_ticket, keys, scale, SPLIT, INDEX, WARPGROUPS
            )
            job_ptr = out_ptr + read_note(channel, q_slot, OUT_ROW) * D
            _store(job_ptr, HEADS * D, rows, main, 0, D)
            if SPLIT:
                _store(job_ptr, HEADS * D, rows, rest, MAIN, D)
        else:  # the segment ends before this warpgroup's queries
            for ticket in range(kv_ticket, end_ticket):
                signal(channel.k.empty.index(take(channel.k, ticket)))
                if ticket > kv_ticket:
                    _turn("sync", INDEX, WARPGROUPS)
                    _turn("arrive", INDEX + 1, WARPGROUPS)
                signal(channel.v.empty.index(take(channel.v, ticket)))
        signal(channel.q.empty.index(q_slot))
        q_ticket, kv_ticket = q_ticket + WARPGROUPS, end_ticket
        q_slot = take(channel.q, q_ticket)
        keys = read_note(channel, q_slot, KEYS).to(gl.int32)
    if INDEX == 0:
        _turn("sync", INDEX, WARPGROUPS)
