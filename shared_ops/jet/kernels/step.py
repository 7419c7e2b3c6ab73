"""The gated delta rule a token at a time: one read and one write of the state.

A program serves one head of one sequence. It takes the first `num_decodes` sequences and any other
of one token, and it fills the rows of padding. The state is walked in blocks of rows, each held as
a tuple of BLOCK_K-wide tiles, so that K = 96 is not padded to 128.
"""

import triton
import triton.language as tl

from shared_ops.jet.kernels.common import (
    batch_kernel,
    gates,
    inverse_length,
    is_malformed,
    load_sequence,
    silu,
    unserved_value,
)
from shared_ops.runtime.triton_helpers import round_to


@triton.jit
def load_vector(x, K: tl.constexpr, BLOCK_K: tl.constexpr):
    tiles = ()
    for first in tl.static_range(0, K, BLOCK_K):
        column = first + tl.arange(0, BLOCK_K)[None, :]
        tiles += (tl.load(x + column, mask=column < K, other=0.0).to(tl.float32),)
    return tiles


@triton.jit
def unit_vector(tiles, ACTIVATE: tl.constexpr):
    if ACTIVATE:
        tiles = [silu(tile) for tile in tiles]
    squares = tl.zeros_like(tiles[0])
    for i in tl.static_range(len(tiles)):
        squares += tiles[i] * tiles[i]
    scale = inverse_length(tl.sum(squares))
    return [tile * scale for tile in tiles]


@triton.jit
def load_rows(state, row, wanted, ROW_STRIDE: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr):
    tiles = ()
    for first in tl.static_range(0, K, BLOCK_K):
        column = first + tl.arange(0, BLOCK_K)
        pointers = state + row[:, None] * ROW_STRIDE + column
        tiles += (tl.load(pointers, mask=wanted[:, None] & (column < K), other=0.0),)
    return tiles


@triton.jit
def step_token(
    q, k, v, g, beta, state, resumes, upcoming,
    ROW_STRIDE: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, WHOLE_V: tl.constexpr,
):  # fmt: skip
    """Pass one token through the state, whose first rows are `upcoming`.

    v and the result are [WHOLE_V], in float32.
    """
    decay = tl.exp(g)
    block = tl.arange(0, WHOLE_V // BLOCK_V)[:, None]
    outputs = tl.zeros((WHOLE_V // BLOCK_V, BLOCK_V), tl.float32)
    row = tl.arange(0, BLOCK_V).to(tl.int64)
    values = tl.reshape(v, outputs.shape)
    for first in range(0, V, BLOCK_V):
        tiles = [tile.to(tl.float32) * decay for tile in upcoming]
        ahead = row + first + BLOCK_V
        upcoming = load_rows(state, ahead, resumes & (ahead < V), ROW_STRIDE, K, BLOCK_K)
        value = tl.sum(tl.where(block == first // BLOCK_V, values, 0.0), 0)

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
                round_to(updated, state.dtype.element_ty),
                mask=(first + row[:, None] < V) & (column < K),
            )
        outputs = tl.where(block == first // BLOCK_V, tl.sum(read, 1)[None, :], outputs)
    tl.debug_barrier()  # the next token reads this state, and the outputs may replace v
    return tl.reshape(outputs, (WHOLE_V,)) * K**-0.5


@triton.jit
def fill_unserved(
    out, sequence, start, end, slot, malformed, tokens, out_stride,
    V: tl.constexpr, WHOLE_V: tl.constexpr,
):  # fmt: skip
    """A sequence's rows of one head. In a malformed batch, all fall to the first sequence."""
    value = unserved_value(slot, malformed)
    start = tl.where(malformed, 0, start)
    end = tl.where(malformed, tl.where(sequence == 0, tokens, 0), end)
    column = tl.arange(0, WHOLE_V)
    for first in range(start, end, 8):
        token = (first + tl.arange(0, 8)).to(tl.int64)[:, None]
        values = round_to(tl.zeros((8, WHOLE_V), tl.float32) + value, out.dtype.element_ty)
        tl.store(out + token * out_stride + column, values, mask=(token < end) & (column < V))


@batch_kernel
def delta_step(
    q, k, v, g, beta, a_log, dt_bias, state, out, cu_seqlens, state_slots, has_state,
    tokens, sequences, slots, num_decodes,
    q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride,
    g_stride, beta_stride, out_stride, slot_stride,
    HEAD_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, WHOLE_V: tl.constexpr,
):  # fmt: skip
    """With `a_log`, the inputs are a Jet layer's raw projections, and are activated here."""
    raw: tl.constexpr = a_log is not None
    sequence, head = tl.program_id(0) // HEADS, (tl.program_id(0) % HEADS).to(tl.int64)
    start, end, slot, resumes = load_sequence(
        cu_seqlens, state_slots, has_state, sequence, sequences, tokens
    )
    out += head * V
    malformed = is_malformed(cu_seqlens, sequences, tokens)
    unserved = malformed | (slot < 0) | (slot >= slots)
    # The usual path comes first: a jump over the other can miss a cold instruction cache.
    if (unserved == 0) & ((sequence < num_decodes) | (end - start == 1)):
        state += slot * slot_stride + head * HEAD_STRIDE
        row, column = tl.arange(0, BLOCK_V).to(tl.int64), tl.arange(0, WHOLE_V)
        for offset in range(end - start):
            token, carries = start.to(tl.int64) + offset, resumes | (offset > 0)
            first_rows = load_rows(state, row, carries & (row < V), ROW_STRIDE, K, BLOCK_K)
            value = tl.load(
                v + token * v_stride + head * v_head_stride + column, mask=column < V, other=0.0
            )
            log_decay = tl.load(g + token * g_stride + head).to(tl.float32)
            strength = tl.load(beta + token * beta_stride + head).to(tl.float32)
            query = load_vector(q + token * q_stride + head * q_head_stride, K, BLOCK_K)
            key = load_vector(k + token * k_stride + head * k_head_stride, K, BLOCK_K)
            if raw:
                log_decay, strength = gates(log_decay, strength, a_log + head, dt_bias + head)
            result = step_token(
                unit_vector(query, raw), unit_vector(key, raw), value.to(tl.float32), log_decay,
                strength, state, carries, first_rows, ROW_STRIDE, K, V, BLOCK_K, BLOCK_V, WHOLE_V,
            )  # fmt: skip
            result = round_to(result, out.dtype.element_ty)
            tl.store(out + token * out_stride + column, result, mask=column < V)
    if unserved:
        fill_unserved(out, sequence, start, end, slot, malformed, tokens, out_stride, V, WHOLE_V)
