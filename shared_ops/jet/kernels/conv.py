"""The dynamic convolution over whole prompts, in three kernels.

`advance_windows` copies each sequence's window, its last W − 1 inputs, out of the pool and stores
the next one. `activate` applies silu to the features. `convolve` then generates the taps for a tile
of tokens and channels with matrix products, and applies them at once, so they never reach memory.
"""

import triton
import triton.language as tl

from shared_ops.jet.kernels.common import (
    batch_kernel,
    is_malformed,
    load_sequence,
    silu,
    unserved_value,
)
from shared_ops.runtime.triton_helpers import dot, round_to


@triton.jit
def _sequences_of(token, cu_seqlens, sequences):
    """The last sequence that starts at or before each token, by bisection."""
    low = token * 0
    span = sequences + 1
    while span > 1:
        half = span // 2
        low = tl.where(tl.load(cu_seqlens + low + half) <= token, low + half, low)
        span -= half
    return low


@batch_kernel
def activate(features, out, stride, R: tl.constexpr, BLOCK_R: tl.constexpr):
    """The features' silu, once instead of once for each block of channels."""
    token, r = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_R)
    values = tl.load(features + token * stride + r, mask=r < R, other=0.0).to(tl.float32)
    tl.store(out + token * R + r, round_to(silu(values), out.dtype.element_ty), mask=r < R)


@triton.jit
def input_rows(
    token, x, history, cu_seqlens, state_slots, has_state, tokens, sequences, slots, x_stride,
    malformed, CHANNELS: tl.constexpr, W: tl.constexpr,
):  # fmt: skip
    """The W rows that each token reads, oldest first; whether it is live; and its result if not.

    `x` and `history` point at a run of channels: a choice between single pointers would hide their
    alignment from the compiler.
    """
    sequence = _sequences_of(token, cu_seqlens, sequences)
    start, _, slot, _ = load_sequence(
        cu_seqlens, state_slots, has_state, sequence, sequences, tokens
    )
    rows = ()
    for w in tl.static_range(W):
        age = token - start + w  # in the window, continued by the sequence's tokens
        kept = history + (sequence.to(tl.int64) * (W - 1) + age) * CHANNELS
        rows += (tl.where(age < W - 1, kept, x + (token.to(tl.int64) + (w + 1 - W)) * x_stride),)
    live = (malformed == 0) & (token < tokens) & (slot >= 0) & (slot < slots)
    return rows, live, unserved_value(slot, malformed)


@batch_kernel
def convolve(
    x, features, weight, bias, history, out, cu_seqlens, state_slots, has_state,
    tokens, sequences, slots, x_stride, features_stride, out_stride, weight_stride,
    CHANNELS: tl.constexpr, R: tl.constexpr, W: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """`features` have been through their silu.

    Tiles span sequences, so that short ones share a pass over the weight.
    """
    channel_blocks = tl.cdiv(CHANNELS, BLOCK_C)
    token = (tl.program_id(0) // channel_blocks * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    first_channel = tl.program_id(0) % channel_blocks * BLOCK_C
    present, row = token < tokens, token.to(tl.int64)

    channel = first_channel + tl.arange(0, BLOCK_C)
    real = channel < CHANNELS
    first_tap = channel.to(tl.int64) * W
    taps = ()
    for _tap in tl.static_range(W):
        taps += (tl.zeros((BLOCK_T, BLOCK_C), tl.float32),)
    for first in range(0, R, BLOCK_R):
        r = first + tl.arange(0, BLOCK_R)
        hidden = tl.load(features + row * features_stride + r, mask=present & (r < R), other=0.0)
        summed = ()
        for w in tl.static_range(W):
            pointers = weight + (first_tap + w) * weight_stride + r[:, None]
            generator = tl.load(pointers, mask=real & (r[:, None] < R), other=0.0)
            summed += (dot(hidden, generator, taps[w]),)
        taps = summed

    rows, live, filler = input_rows(
        token, x + channel[None, :], history + channel[None, :], cu_seqlens, state_slots, has_state,
        tokens, sequences, slots, x_stride, is_malformed(cu_seqlens, sequences, tokens),
        CHANNELS, W,
    )  # fmt: skip
    inputs, offsets = (), ()  # all loaded before any is used, so that their latencies overlap
    for w in tl.static_range(W):
        inputs += (tl.load(rows[w], mask=live & real, other=0.0),)
        offsets += (tl.load(bias + first_tap + w, mask=real, other=0.0),)
    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for w in tl.static_range(W):
        total += (taps[w] + offsets[w].to(tl.float32)) * inputs[w].to(tl.float32)
    result = round_to(tl.where(live, silu(total), filler), x.dtype.element_ty)
    tl.store(out + row * out_stride + channel, result, mask=present & real)


@batch_kernel
def advance_windows(
    x, windows, history, cu_seqlens, state_slots, has_state,
    tokens, sequences, slots, x_stride, slot_stride,
    CHANNEL_STRIDE: tl.constexpr, AGE_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr, W: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Move each window to `history`, [sequences, W − 1, channels], and store the next one."""
    start, end, slot, resumes = load_sequence(
        cu_seqlens, state_slots, has_state, tl.program_id(0), sequences, tokens
    )
    if (slot < 0) | (slot >= slots) | (end <= start):
        return
    channel = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)).to(tl.int64)
    age = tl.arange(0, triton.next_power_of_2(W)).to(tl.int64)[:, None]
    source = end - (W - 1) + age
    real = (channel < CHANNELS) & (age < W - 1)
    windows += slot * slot_stride + channel * CHANNEL_STRIDE
    old = tl.load(windows + age * AGE_STRIDE, mask=real & resumes, other=0.0).to(tl.float32)
    history += (tl.program_id(0).to(tl.int64) * (W - 1) + age) * CHANNELS + channel
    tl.store(history, round_to(old, history.dtype.element_ty), mask=real)
    fresh = tl.load(x + source * x_stride + channel, mask=real & (source >= start), other=0.0)
    kept = tl.load(
        windows + (age + end - start) * AGE_STRIDE,
        mask=real & (source < start) & resumes,
        other=0.0,
    )
    values = tl.where(source >= start, fresh.to(tl.float32), kept.to(tl.float32))
    if is_malformed(cu_seqlens, sequences, tokens):  # asked late, not to delay the loads
        return
    tl.debug_barrier()  # the window shifts in place
    tl.store(windows + age * AGE_STRIDE, round_to(values, windows.dtype.element_ty), mask=real)
