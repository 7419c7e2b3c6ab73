"""The gated delta rule a token at a time: one read and one write of the state.

A program serves one head of one sequence. It takes the first `num_decodes` sequences and any other
of one token, and it fills the rows of padding. The state is walked in blocks of rows, each held as
a tuple of BLOCK_K-wide tiles, so that K = 96 is not padded to 128.
"""

import triton
import triton.language as tl

from shared_ops.jet.kernels.common import (
    batch_kernel,
    gated_norm,
    gates,
    inverse_length,
    load_sequence,
    padding_value,
    silu,
)
from shared_ops.jet.kernels.conv import advance_window
from shared_ops.runtime.triton_helpers import narrow


@triton.jit
def _unit_vector(x, K: tl.constexpr, BLOCK_K: tl.constexpr, ACTIVATE: tl.constexpr):
    tiles, squares = (), tl.zeros((1, BLOCK_K), tl.float32)
    for first in tl.static_range(0, K, BLOCK_K):
        column = first + tl.arange(0, BLOCK_K)[None, :]
        tile = tl.load(x + column, mask=column < K, other=0.0).to(tl.float32)
        if ACTIVATE:
            tile = silu(tile)
        tiles += (tile,)
        squares += tile * tile
    scale = inverse_length(tl.sum(squares))
    return [tile * scale for tile in tiles]


@triton.jit
def _load_rows(
    state, row, wanted, ROW_STRIDE: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr
):
    tiles = ()
    for first in tl.static_range(0, K, BLOCK_K):
        column = first + tl.arange(0, BLOCK_K)
        pointers = state + row[:, None] * ROW_STRIDE + column
        tiles += (tl.load(pointers, mask=wanted[:, None] & (column < K), other=0.0),)
    return tiles


@triton.jit
def _step(
    q, k, v, g, beta, state, resumes, upcoming,
    ROW_STRIDE: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, WHOLE_V: tl.constexpr,
):  # fmt: skip
    """Pass one token through the state, whose first rows are `upcoming`. Returns [WHOLE_V]."""
    decay = tl.exp(g)
    block = tl.arange(0, WHOLE_V // BLOCK_V)[:, None]
    outputs = tl.zeros((WHOLE_V // BLOCK_V, BLOCK_V), tl.float32)
    row = tl.arange(0, BLOCK_V).to(tl.int64)
    next_value = tl.load(v + row, mask=row < V, other=0.0)
    for first in range(0, V, BLOCK_V):
        tiles = [tile.to(tl.float32) * decay for tile in upcoming]
        value = next_value.to(tl.float32)
        ahead = row + first + BLOCK_V
        upcoming = _load_rows(state, ahead, resumes & (ahead < V), ROW_STRIDE, K, BLOCK_K)
        next_value = tl.load(v + ahead, mask=ahead < V, other=0.0)

        recalled = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
        for i in tl.static_range(len(tiles)):
            recalled += tiles[i] * k[i]
        write = beta * (value - tl.sum(recalled, 1))
        read = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
        for i in tl.static_range(len(tiles)):
            updated = tiles[i] + write[:, None] * k[i]
            read += updated * q[i]
            column = i * BLOCK_K + tl.arange(0, BLOCK_K)
            tl.store(
                state + (first + row[:, None]) * ROW_STRIDE + column,
                narrow(updated, state.dtype.element_ty),
                mask=(first + row[:, None] < V) & (column < K),
            )
        outputs = tl.where(block == first // BLOCK_V, tl.sum(read, 1)[None, :], outputs)
    tl.debug_barrier()  # the next token reads this state, and the outputs may replace v
    return tl.reshape(outputs, (WHOLE_V,)) * K**-0.5


@triton.jit
def _fill(out, start, end, value, out_stride, V: tl.constexpr, WHOLE_V: tl.constexpr):
    column = tl.arange(0, WHOLE_V)
    for first in range(start, end, 8):
        token = (first + tl.arange(0, 8)).to(tl.int64)[:, None]
        values = narrow(tl.zeros((8, WHOLE_V), tl.float32) + value, out.dtype.element_ty)
        tl.store(out + token * out_stride + column, values, mask=(token < end) & (column < V))


@batch_kernel
def delta_step(
    q, k, v, g, beta, state, out, cu_seqlens, state_slots, has_state,
    tokens, sequences, slots, num_decodes,
    q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride,
    g_stride, beta_stride, slot_stride,
    HEAD_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, WHOLE_V: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0) // HEADS, (tl.program_id(0) % HEADS).to(tl.int64)
    start, end, slot, resumes = load_sequence(
        cu_seqlens, state_slots, has_state, sequence, sequences, tokens
    )
    out += head * V
    if (slot < 0) | (slot >= slots):
        _fill(out, start, end, padding_value(slot), HEADS * V, V, WHOLE_V)
    elif (sequence < num_decodes) | (end - start == 1):
        state += slot * slot_stride + head * HEAD_STRIDE
        row, column = tl.arange(0, BLOCK_V).to(tl.int64), tl.arange(0, WHOLE_V)
        for offset in range(end - start):
            token, carries = start.to(tl.int64) + offset, resumes | (offset > 0)
            first_rows = _load_rows(state, row, carries & (row < V), ROW_STRIDE, K, BLOCK_K)
            result = _step(
                _unit_vector(q + token * q_stride + head * q_head_stride, K, BLOCK_K, False),
                _unit_vector(k + token * k_stride + head * k_head_stride, K, BLOCK_K, False),
                v + token * v_stride + head * v_head_stride,
                tl.load(g + token * g_stride + head).to(tl.float32),
                tl.load(beta + token * beta_stride + head).to(tl.float32),
                state, carries, first_rows, ROW_STRIDE, K, V, BLOCK_K, BLOCK_V, WHOLE_V,
            )  # fmt: skip
            result = narrow(result, out.dtype.element_ty)
            tl.store(out + token * (HEADS * V) + column, result, mask=column < V)


@triton.jit
def _prefetch(state, wanted, SIZE: tl.constexpr, LINES: tl.constexpr):
    offset = tl.minimum(
        tl.arange(0, LINES) * (1024 // state.dtype.element_ty.primitive_bitwidth), SIZE - 1
    )
    if wanted:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [state + offset], tl.int32, False, 1
        )


@batch_kernel
def fused_step(
    projected, a_log, dt_bias, norm_weight, windows, state, out, cu_seqlens, state_slots, has_state,
    tokens, sequences, slots, num_decodes, eps, stride, out_stride, window_stride, slot_stride,
    K_COLUMN: tl.constexpr, X_COLUMN: tl.constexpr, GATE_COLUMN: tl.constexpr,
    DECAY_COLUMN: tl.constexpr, BETA_COLUMN: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr, AGE_STRIDE: tl.constexpr, W: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, WHOLE_V: tl.constexpr,
    NORMALIZE: tl.constexpr, OVERLAP: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """`delta_step` with the activations before it and the norm after it. It follows `convolve`,
    finds v in `out`, and advances the window of every sequence, long ones too.

    With OVERLAP it starts while `convolve` still runs, and fetches state until that has finished.
    """
    sequence, head = tl.program_id(0) // HEADS, (tl.program_id(0) % HEADS).to(tl.int64)
    start, end, slot, resumes = load_sequence(
        cu_seqlens, state_slots, has_state, sequence, sequences, tokens
    )
    live = (slot >= 0) & (slot < slots) & (end > start)
    row, column = tl.arange(0, BLOCK_V).to(tl.int64), tl.arange(0, WHOLE_V)
    if live & ((sequence < num_decodes) | (end - start == 1)):
        state += slot * slot_stride + head * HEAD_STRIDE
        if PREFETCH:
            _prefetch(state, resumes, V * K, PREFETCH)
        for offset in range(end - start):
            token, carries = start.to(tl.int64) + offset, resumes | (offset > 0)
            first_rows = _load_rows(state, row, carries & (row < V), ROW_STRIDE, K, BLOCK_K)
            inputs, result_row = projected + token * stride, out + token * out_stride + head * V
            gate = tl.load(inputs + GATE_COLUMN + head * V + column, mask=column < V)
            scale = tl.load(norm_weight + column, mask=column < V)
            q = _unit_vector(inputs + head * K, K, BLOCK_K, True)
            k = _unit_vector(inputs + K_COLUMN + head * K, K, BLOCK_K, True)
            g, beta = gates(
                tl.load(inputs + DECAY_COLUMN + head).to(tl.float32),
                tl.load(inputs + BETA_COLUMN + head).to(tl.float32),
                a_log + head,
                dt_bias + head,
            )
            if OVERLAP:
                tl.extra.cuda.gdc_wait()
            result = _step(
                q, k, result_row, g, beta, state, carries, first_rows,
                ROW_STRIDE, K, V, BLOCK_K, BLOCK_V, WHOLE_V,
            )  # fmt: skip
            if NORMALIZE:
                result = gated_norm(result, tl.sum(result * result) / V, gate, scale, eps)
            tl.store(result_row + column, narrow(result, out.dtype.element_ty), mask=column < V)
    if OVERLAP:
        tl.extra.cuda.gdc_wait()  # in idle programs too: later kernels wait only for this one
    if live:
        advance_window(
            projected + X_COLUMN, windows + slot * window_stride, start, end, resumes,
            head * V + column, column < V, stride, CHANNEL_STRIDE, AGE_STRIDE, W,
        )  # fmt: skip
