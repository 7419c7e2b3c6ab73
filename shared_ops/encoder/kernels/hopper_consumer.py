"""A consumer warpgroup: the online softmax of 64 queries over their segment's keys.

Each pass of the loop multiplies the last tile's weights by its values, then the queries by the next
tile's keys, and then computes that tile's weights while other consumers use the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from shared_ops.encoder.kernels.common import LOWEST_PEAK, softmax_inverse, within_window
from shared_ops.encoder.kernels.hopper_producer import (
    KEYS,
    NO_MORE_JOBS,
    ORIGIN,
    OUT_ROW,
    ROWS,
    key_tiles,
    read_header,
)
from shared_ops.encoder.kernels.hopper_ring import row_layout
from shared_ops.runtime.pipeline import release, wait_full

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
def _turn(ACTION: gl.constexpr, INDEX: gl.constexpr, CONSUMERS: gl.constexpr):
    """Named barriers hand the tensor cores round, which keeps the softmaxes apart: 2% faster."""
    if CONSUMERS > 1:
        instruction: gl.constexpr = _turn_instruction(ACTION, INDEX % CONSUMERS)
        gl.inline_asm_elementwise(instruction, "=r", [], gl.int32, False, 1)


@gluon.jit
def _start_logits(rings, q_stage, k_stage, SPLIT: gl.constexpr):
    logits = _zeros(rings.k.main.shape[1])
    for i in gl.static_range(2 if SPLIT else 1):
        q, k = rings.q[i].index(q_stage), rings.k[i].index(k_stage).permute((1, 0))
        logits = warpgroup_mma(q, k, logits, use_acc=i > 0, is_async=True)
    return logits


@gluon.jit
def _start_product(weights, v, total):
    operand: gl.constexpr = gl.DotOperandLayout(0, _product_layout(v.shape[1]), 2)
    weights = gl.convert_layout(weights, operand, assert_trivial=True)
    return warpgroup_mma(weights, v, total, is_async=True)


@gluon.jit
def _add_values(main, rest, weights, ring, stage, SPLIT: gl.constexpr):
    pending = _start_product(weights, ring.main.index(stage), main)
    if SPLIT:
        pending_rest = _start_product(weights, ring.rest.index(stage), rest)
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
    rings, q_stage, first_step, end_step, keys, scale, left, right, sinks_ptr,
    HEADS: gl.constexpr, SPLIT: gl.constexpr, INDEX: gl.constexpr, CONSUMERS: gl.constexpr,
):  # fmt: skip
    """One job's result, as its main and remaining columns."""
    dtype: gl.constexpr = rings.q.main.dtype
    BLOCK_K: gl.constexpr = rings.k.main.shape[1]

    k_stage = wait_full(rings.k.pipeline, first_step)
    fence_async_shared()
    logits = warpgroup_mma_wait(0, [_start_logits(rings, q_stage, k_stage, SPLIT)])
    release(rings.k.pipeline, k_stage)
    column = gl.arange(0, BLOCK_K, gl.SliceLayout(0, _product_layout(BLOCK_K)))[None, :]
    ragged = keys - (end_step - first_step - 1) * BLOCK_K
    # column < ragged, with the thread's own offset on the right: the left is then constant, where
    # otherwise 32 registers would hold it.
    logits = gl.where((column & ~6) < ragged - (column & 6), logits, -float("inf"))
    if left is None:
        peak = gl.where(keys > 0, gl.max(logits, 1) * scale, 0.0)  # [QUERIES], in base 2
    else:
        row = gl.arange(0, QUERIES, gl.SliceLayout(1, _product_layout(BLOCK_K)))
        origin = read_header(rings, q_stage, ORIGIN).to(gl.int32)
        logits = within_window(logits, row[:, None], column, origin, left + right)
        peak = gl.maximum(gl.max(logits, 1) * scale, LOWEST_PEAK)
    exponentials = gl.exp2(logits * scale - peak[:, None])
    total = gl.sum(exponentials, 1)
    main, rest = _zeros(rings.v.main.shape[2]), _zeros(rings.v.rest.shape[2])

    for step in range(first_step + 1, end_step):
        weights = exponentials.to(dtype)
        v_stage = wait_full(rings.v.pipeline, step - 1)
        k_stage = wait_full(rings.k.pipeline, step)
        fence_async_shared()
        _turn("sync", INDEX, CONSUMERS)
        # The weights are spent before the next logits arrive: the registers cannot hold both.
        main, rest = _add_values(main, rest, weights, rings.v, v_stage, SPLIT)
        pending = _start_logits(rings, q_stage, k_stage, SPLIT)
        _turn("arrive", INDEX + 1, CONSUMERS)
        logits = warpgroup_mma_wait(0, [pending])
        release(rings.k.pipeline, k_stage)
        release(rings.v.pipeline, v_stage, False)

        if left is not None:
            first = keys - (end_step - step) * BLOCK_K
            logits = within_window(logits, row[:, None], column, origin - first, left + right)
        new_peak = gl.maximum(peak, gl.max(logits, 1) * scale)
        decay = gl.exp2(peak - new_peak)
        peak = new_peak
        exponentials = gl.exp2(logits * scale - peak[:, None])
        total = total * decay + gl.sum(exponentials, 1)
        main = _scaled(main, decay)
        if SPLIT:
            rest = _scaled(rest, decay)

    weights = exponentials.to(dtype)
    v_stage = wait_full(rings.v.pipeline, end_step - 1)
    fence_async_shared()
    main, rest = _add_values(main, rest, weights, rings.v, v_stage, SPLIT)
    release(rings.v.pipeline, v_stage)
    has_keys = keys > 0
    if left is not None:
        has_keys &= origin + row + left + right >= 0
    if sinks_ptr is not None:
        sinks_ptr += read_header(rings, q_stage, OUT_ROW) % HEADS
    inverse = softmax_inverse(total, peak, has_keys, sinks_ptr)
    return _scaled(main, inverse), _scaled(rest, inverse)


@gluon.jit
def consume(
    rings, out_ptr, scale, left, right, sinks_ptr,
    INDEX: gl.constexpr, HEADS: gl.constexpr, D: gl.constexpr, CONSUMERS: gl.constexpr,
):  # fmt: skip
    MAIN: gl.constexpr = rings.q.main.shape[2]
    SPLIT: gl.constexpr = MAIN < D
    if INDEX == CONSUMERS - 1:
        _turn("arrive", INDEX + 1, CONSUMERS)
    q_step, kv_step = gl.to_tensor(INDEX), gl.to_tensor(0)
    q_stage = wait_full(rings.q.pipeline, q_step)
    keys = read_header(rings, q_stage, KEYS).to(gl.int32)
    while keys != NO_MORE_JOBS:
        end_step = kv_step + key_tiles(rings, keys)
        rows = read_header(rings, q_stage, ROWS).to(gl.int32)
        if rows > 0:
            main, rest = _attend(
                rings, q_stage, kv_step, end_step, keys, scale, left, right, sinks_ptr,
                HEADS, SPLIT, INDEX, CONSUMERS,
            )  # fmt: skip
            job_ptr = out_ptr + read_header(rings, q_stage, OUT_ROW) * D
            _store(job_ptr, HEADS * D, rows, main, 0, D)
            if SPLIT:
                _store(job_ptr, HEADS * D, rows, rest, MAIN, D)
        else:  # the segment ends before this warpgroup's queries
            for step in range(kv_step, end_step):
                release(rings.k.pipeline, wait_full(rings.k.pipeline, step))
                if step > kv_step:
                    _turn("sync", INDEX, CONSUMERS)
                    _turn("arrive", INDEX + 1, CONSUMERS)
                release(rings.v.pipeline, wait_full(rings.v.pipeline, step))
        release(rings.q.pipeline, q_stage)
        q_step, kv_step = q_step + CONSUMERS, end_step
        q_stage = wait_full(rings.q.pipeline, q_step)
        keys = read_header(rings, q_stage, KEYS).to(gl.int32)
    if INDEX == 0:
        _turn("sync", INDEX, CONSUMERS)
