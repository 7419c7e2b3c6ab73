"""A Jet layer's decode step in two launches: the taps' matrix product, then everything else.

A backend that lets the second start before the first has ended gives it WAIT_FOR_TAPS, a device
function. It then fetches its state and inputs while the taps are still being generated.
"""

import triton.language as tl

from shared_ops.jet.kernels.common import (
    batch_kernel,
    gated_norm,
    gates,
    is_malformed,
    load_sequence,
    silu,
)
from shared_ops.jet.kernels.step import (
    fill_unserved,
    load_rows,
    load_vector,
    step_token,
    unit_vector,
)
from shared_ops.runtime.triton_helpers import dot, round_to


@batch_kernel
def generate_taps(
    projected, weight, bias, taps, tokens, stride, weight_stride,
    FEATURES_COLUMN: tl.constexpr, CHANNELS: tl.constexpr, R: tl.constexpr, W: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """Fill taps, [tokens, W, channels]. The weight is on the product's long side."""
    dtype: tl.constexpr = taps.dtype.element_ty
    token = (tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)
    column = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    real = column < CHANNELS * W
    row = (column % CHANNELS * W + column // CHANNELS).to(tl.int64)
    offset = tl.load(bias + row, mask=real, other=0.0)
    total = tl.zeros((BLOCK_N, BLOCK_T), tl.float32)
    for first in range(0, R, BLOCK_R):
        r = first + tl.arange(0, BLOCK_R)
        generator = tl.load(weight + row * weight_stride + r, mask=real & (r < R), other=0.0)
        features = tl.load(
            projected + FEATURES_COLUMN + token * stride + r[:, None],
            mask=(token < tokens) & (r[:, None] < R),
            other=0.0,
        )
        total = dot(generator, round_to(silu(features.to(tl.float32)), dtype), total)
    result = round_to(total + offset.to(tl.float32), dtype)
    tl.store(taps + token * (CHANNELS * W) + column, result, mask=real & (token < tokens))


@batch_kernel
def fused_step(
    projected, taps, a_log, dt_bias, norm_weight, windows, state, out,
    cu_seqlens, state_slots, has_state, tokens, sequences, slots, eps,
    stride, out_stride, window_stride, slot_stride,
    K_COLUMN: tl.constexpr, X_COLUMN: tl.constexpr, GATE_COLUMN: tl.constexpr,
    DECAY_COLUMN: tl.constexpr, BETA_COLUMN: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr, AGE_STRIDE: tl.constexpr, W: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, WHOLE_V: tl.constexpr,
    WAIT_FOR_TAPS: tl.constexpr,
):  # fmt: skip
    """The convolution, the activations, the recurrence and the norm, for one head of a sequence."""
    sequence, head = tl.program_id(0) // HEADS, (tl.program_id(0) % HEADS).to(tl.int64)
    start, end, slot, resumes = load_sequence(
        cu_seqlens, state_slots, has_state, sequence, sequences, tokens
    )
    row, column = tl.arange(0, BLOCK_V).to(tl.int64), tl.arange(0, WHOLE_V)
    channel, real = head * V + column, column < V
    malformed = is_malformed(cu_seqlens, sequences, tokens)
    if malformed | (slot < 0) | (slot >= slots):
        if WAIT_FOR_TAPS is not None:  # the trailing padding always waits, so this grid ends last
            WAIT_FOR_TAPS()
        fill_unserved(
            out + head * V, sequence, start, end, slot, malformed, tokens, out_stride, V, WHOLE_V
        )
        return
    state += slot * slot_stride + head * HEAD_STRIDE
    window = windows + slot * window_stride + channel * CHANNEL_STRIDE
    for offset in range(end - start):
        token, carries = start.to(tl.int64) + offset, resumes | (offset > 0)
        columns, inputs = projected + token * stride, ()
        for age in tl.static_range(W - 1):
            inputs += (tl.load(window + age * AGE_STRIDE, mask=real & carries, other=0.0),)
        inputs += (tl.load(columns + X_COLUMN + channel, mask=real, other=0.0),)
        gate = tl.load(columns + GATE_COLUMN + channel, mask=real, other=0.0)
        scale = tl.load(norm_weight + column, mask=real, other=0.0)
        query = load_vector(columns + head * K, K, BLOCK_K)
        key = load_vector(columns + K_COLUMN + head * K, K, BLOCK_K)
        decay = tl.load(columns + DECAY_COLUMN + head).to(tl.float32)
        strength = tl.load(columns + BETA_COLUMN + head).to(tl.float32)
        first_rows = load_rows(state, row, carries & (row < V), ROW_STRIDE, K, BLOCK_K)
        g, beta = gates(decay, strength, a_log + head, dt_bias + head)
        q, k = unit_vector(query, True), unit_vector(key, True)

        if WAIT_FOR_TAPS is not None:
            WAIT_FOR_TAPS()
        v = tl.zeros((WHOLE_V,), tl.float32)
        for w in tl.static_range(W):
            tap = tl.load(taps + (token * W + w) * (HEADS * V) + channel, mask=real, other=0.0)
            v += tap.to(tl.float32) * inputs[w].to(tl.float32)
        result = step_token(
            q, k, silu(v), g, beta, state, carries, first_rows,
            ROW_STRIDE, K, V, BLOCK_K, BLOCK_V, WHOLE_V,
        )  # fmt: skip
        for age in tl.static_range(W - 1):
            kept = round_to(inputs[age + 1].to(tl.float32), windows.dtype.element_ty)
            tl.store(window + age * AGE_STRIDE, kept, mask=real)
        result = gated_norm(result, tl.sum(result * result) / V, gate, scale, eps)
        tl.store(
            out + token * out_stride + channel, round_to(result, out.dtype.element_ty), mask=real
        )
        tl.debug_barrier()  # the next token reads this window
