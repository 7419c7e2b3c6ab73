"""A batch of one token, whose time goes to reading weights: each program takes a few of their rows.

A program asks for all its rows at once, so the bytes in flight are bounded only by the registers.
A backend that lets a kernel start before the previous one has ended gives it OVERLAP, a device
function that waits for that one. The weights then stream on through the gaps between kernels.
"""

import triton
import triton.language as tl

from shared_ops.jet.kernels.common import batch_kernel, gates, inverse_length, silu, unserved_value
from shared_ops.runtime.triton_helpers import inverse_root, round_to


@triton.jit
def _load_tiles(rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ONCE: tl.constexpr = False):
    """With ONCE, they are the first to leave the cache."""
    policy: tl.constexpr = "evict_first" if ONCE else ""
    tiles = ()
    for first in tl.static_range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        tiles += (tl.load(rows + column, mask=column < WIDTH, other=0.0, eviction_policy=policy),)
    return tiles


@triton.jit
def project_rows(
    x, weight, norm_weight, addend, out, eps, weight_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """ROWS rows of the weight. With GATED, they are a gate's and an up projection's in turns."""
    each: tl.constexpr = 2 if GATED else 1  # rows for one output
    first = tl.program_id(0) * (ROWS // each)
    output, row = first + tl.arange(0, ROWS // each), tl.arange(0, ROWS)[:, None]
    row = tl.minimum(first + row // each, OUTPUTS - 1) + row % each * OUTPUTS
    tiles = _load_tiles(weight + row.to(tl.int64) * weight_stride, INPUTS, BLOCK, ONCE=True)
    if norm_weight is not None:
        scales = _load_tiles(norm_weight, INPUTS, BLOCK)
    if OVERLAP is not None:
        OVERLAP((), WAIT=True)
    inputs = _load_tiles(x, INPUTS, BLOCK)
    if addend is not None:
        added = tl.load(addend + output, mask=output < OUTPUTS)
    # The barrier keeps every load above it, and the branch, never taken, all unpacking below.
    tl.debug_barrier()
    if first >= OUTPUTS:
        return

    per_thread: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    sums = tl.zeros((ROWS, BLOCK // per_thread), tl.float32)
    squares = tl.zeros((1, BLOCK), tl.float32)
    for i in tl.static_range(len(tiles)):
        values = inputs[i].to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= scales[i].to(tl.float32)
        products = tiles[i].to(tl.float32) * values
        sums += tl.sum(tl.reshape(products, (ROWS, BLOCK // per_thread, per_thread)), 2)
    result = tl.sum(sums, 1)
    if norm_weight is not None:
        result *= inverse_root(tl.sum(squares) / INPUTS, eps)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (ROWS // 2, 2)))
        result = silu(gate) * up
    if addend is not None:
        result += added.to(tl.float32)
    tl.store(out + output, round_to(result, out.dtype.element_ty), mask=output < OUTPUTS)


@triton.jit
def _cache_lines(rows, WIDTH: tl.constexpr):
    """A pointer for every 128 bytes of each row."""
    step: tl.constexpr = 1024 // rows.dtype.element_ty.primitive_bitwidth
    lines = tl.arange(0, triton.next_power_of_2((WIDTH + step - 1) // step))
    return rows + tl.minimum(lines * step, WIDTH - 1)


@triton.jit
def _unit_rows(rows):
    rows = silu(rows.to(tl.float32))
    return rows * inverse_length(tl.sum(rows * rows, 1))[:, None]


@batch_kernel
def step_rows(
    projected, weight, bias, a_log, dt_bias, windows, state, mixed,
    cu_seqlens, state_slots, has_state, slots, weight_stride, window_stride, slot_stride,
    K_COLUMN: tl.constexpr, X_COLUMN: tl.constexpr, FEATURES_COLUMN: tl.constexpr,
    DECAY_COLUMN: tl.constexpr, BETA_COLUMN: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr, AGE_STRIDE: tl.constexpr, W: tl.constexpr, R: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    WHOLE_K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The taps, the convolution and the recurrence, for ROWS rows of one head's state.

    Rows are independent until the norm, which is left to the next kernel.
    """
    head = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    real, row = row < V, tl.minimum(row, V - 1).to(tl.int64)
    channel = head * V + row
    state += head * HEAD_STRIDE + row * ROW_STRIDE
    windows += channel * CHANNEL_STRIDE
    weight += channel * W * weight_stride
    bias += channel * W
    if OVERLAP is not None:
        wanted = (bias, a_log + head + row * 0, dt_bias + head + row * 0)
        for w in tl.static_range(W):
            wanted += (_cache_lines(weight + w * weight_stride, R),)
        OVERLAP(wanted, WAIT=False)
        likely = tl.load(state_slots, volatile=True).to(tl.int64)  # it may still change
        likely = tl.maximum(tl.minimum(likely, slots - 1), 0)
        wanted = (_cache_lines(state + likely * slot_stride, K),)
        for age in tl.static_range(W - 1):
            wanted += (windows + likely * window_stride + age * AGE_STRIDE,)
        OVERLAP(wanted, WAIT=True)

    start, end = tl.load(cu_seqlens), tl.load(cu_seqlens + 1)
    slot, resumes = tl.load(state_slots).to(tl.int64), tl.load(has_state) != 0
    generator, offsets = (), ()
    for w in tl.static_range(W):
        generator += (_load_tiles(weight + w * weight_stride, R, BLOCK, ONCE=True),)
        offsets += (tl.load(bias + w),)
    shared = projected + row * 0  # a copy for each row arrives in the layout that uses it
    features = _load_tiles(shared + FEATURES_COLUMN, R, BLOCK)
    query = _load_tiles(shared + head * K, K, WHOLE_K)[0]
    key = _load_tiles(shared + K_COLUMN + head * K, K, WHOLE_K)[0]
    newest = tl.load(projected + X_COLUMN + channel)
    decay = tl.load(projected + DECAY_COLUMN + head).to(tl.float32)
    strength = tl.load(projected + BETA_COLUMN + head).to(tl.float32)

    malformed, slot = (start != 0) | (end < 0) | (end > 1), tl.where(end == 0, -1, slot)
    unserved = malformed | (slot < 0) | (slot >= slots)
    column, carries = tl.arange(0, WHOLE_K), real & resumes & (unserved == 0)
    state += slot * slot_stride + column
    windows += slot * window_stride
    tile, inputs = tl.load(state, mask=carries & (column < K), other=0.0), ()
    for age in tl.static_range(W - 1):
        inputs += (tl.load(windows + age * AGE_STRIDE, mask=carries, other=0.0),)
    inputs += (newest,)
    g, beta = gates(decay, strength, a_log + head, dt_bias + head)
    tl.debug_barrier()  # the window shifts in place
    if unserved:
        tl.store(mixed + channel, unserved_value(slot, malformed), mask=real)
        return

    products = tl.zeros((ROWS, BLOCK), tl.float32)
    for i in tl.static_range(len(features)):
        weighted = tl.zeros((ROWS, BLOCK), tl.float32)
        for w in tl.static_range(W):
            weighted += generator[w][i].to(tl.float32) * inputs[w].to(tl.float32)
        products += weighted * silu(features[i].to(tl.float32))
    v = tl.sum(products, 1)[:, None]
    for w in tl.static_range(W):
        v += offsets[w].to(tl.float32) * inputs[w].to(tl.float32)
    k, tile = _unit_rows(key), tile.to(tl.float32) * tl.exp(g)
    tile += beta * (silu(v) - tl.sum(tile * k, 1)[:, None]) * k
    tl.store(mixed + channel, tl.sum(tile * _unit_rows(query), 1)[:, None] * K**-0.5, mask=real)
    tl.store(state, round_to(tile, state.dtype.element_ty), mask=real & (column < K))
    for age in tl.static_range(W - 1):
        kept = round_to(inputs[age + 1].to(tl.float32), windows.dtype.element_ty)
        tl.store(windows + age * AGE_STRIDE, kept, mask=real)
