"""The gated delta rule a chunk of tokens at a time, for sequences of more than one token.

Within a chunk, let γ be the decay since its start, D[t, s] = γ[t] / γ[s] for s ≤ t, and
T = (I + strictly_lower(β K Kᵀ))⁻¹ β. With S the state at the chunk's start:

    R = V − γ K Sᵀ                              what the state does not predict
    O = γ Q Sᵀ + reads R,                       reads = D ∘ (lower(Q Kᵀ) T)
    S = γ[last] S + Rᵀ (writesᵀ K),             writes = T diag(D[last])

`prepare_chunks` does all that is free of S, with a program for each chunk and head. `scan_chunks`
is then the only serial step: a program keeps some rows of S in registers and walks a sequence's
chunks, with two products between one S and the next. Per token and head, the scratch row between
them holds γ q, −γ k, writesᵀ K and reads. Keys are split into KEY_TILES tiles of BLOCK_K columns,
so that K = 96 is not padded to 128.

T, Q Kᵀ and Tᵀ K are made of unit vectors alone, so they are multiplied as float16. Tᵀ K needs that
precision: where keys are nearly parallel, large writes cancel but the keys' rounding errors do not.
Whatever scales with S, V or a decay keeps float32's range: it is multiplied as bfloat16, or as TF32
where the inputs are float16.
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
)
from shared_ops.runtime.triton_helpers import LOG2_E, dot, round_to

# A stronger decay erases the state no better, and would blur the running sum of the later ones.
_STRONGEST_DECAY = tl.constexpr(-30.0)
# The norm's epsilon leaves a tiny key short. This factor keeps it above float16's subnormals.
KEY_SCALE = tl.constexpr(2.0**14)


@triton.jit
def first_chunk(start, sequence, num_decodes, CHUNK: tl.constexpr):
    """Where a sequence's chunks are numbered from. This leaves gaps, but needs no table."""
    return (start // CHUNK + sequence - num_decodes).to(tl.int32)


@triton.jit
def chunk_place(
    program, cu_seqlens, state_slots, has_state, tokens, sequences, num_decodes,
    HEADS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """This program's head, first token and tokens left in its sequence: none if it has no work."""
    index, head = program // HEADS, program % HEADS
    low, span = num_decodes, sequences - num_decodes
    while span > 1:
        half = span // 2
        first = first_chunk(tl.load(cu_seqlens + low + half), low + half, num_decodes, CHUNK)
        low = tl.where(first <= index, low + half, low)
        span -= half
    start, end, slot, _ = load_sequence(cu_seqlens, state_slots, has_state, low, sequences, tokens)
    token = start + (index - first_chunk(start, low, num_decodes, CHUNK)) * CHUNK
    wanted = (slot >= 0) & (end - start > 1) & (token >= start)
    return head.to(tl.int64), token.to(tl.int64), tl.where(wanted, end - token, 0)


@triton.jit
def decay_exponent(log_decay, present):
    """The decay's logarithm to base 2."""
    log_decay = tl.where(log_decay < _STRONGEST_DECAY, _STRONGEST_DECAY, log_decay)
    return tl.where(present, log_decay * LOG2_E, 0.0)


@triton.jit
def scan_place(num_decodes, HEADS: tl.constexpr, V: tl.constexpr, BLOCK_V: tl.constexpr):
    """This program's sequence, head and first row of the state."""
    blocks = tl.cdiv(V, BLOCK_V)
    program = tl.program_id(0)
    head, first_row = program // blocks % HEADS, program % blocks * BLOCK_V
    return num_decodes + program // (blocks * HEADS), head.to(tl.int64), first_row.to(tl.int64)


@triton.jit
def _operand(x, INPUTS: tl.constexpr):
    """Float32, rounded to the inputs' precision but not to their range."""
    if tl.float16 == INPUTS:  # TF32 has the same mantissa; the tensor cores would truncate to it
        bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        rounded = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    else:
        rounded = round_to(x, INPUTS)
    return rounded


@triton.jit
def _product(a, b, total, INPUTS: tl.constexpr):
    """a @ b + total, of operands that `_operand` has rounded."""
    return tl.dot(a, b, total) if tl.float16 == INPUTS else dot(a, b, total)


@triton.jit
def _normalized_rows(
    rows, present, K: tl.constexpr, BLOCK_K: tl.constexpr, KEY_TILES: tl.constexpr,
    ACTIVATE: tl.constexpr, LENGTH: tl.constexpr,
):  # fmt: skip
    tiles, squares = (), tl.zeros((present.shape[0], BLOCK_K), tl.float32)
    for i in tl.static_range(KEY_TILES):
        column = i * BLOCK_K + tl.arange(0, BLOCK_K)
        tile = tl.load(rows[:, None] + column, mask=present[:, None] & (column < K), other=0.0)
        tile = silu(tile.to(tl.float32)) if ACTIVATE else tile.to(tl.float32)
        tiles += (tile,)
        squares += tile * tile
    scale = (inverse_length(tl.sum(squares, 1)) * LENGTH)[:, None]
    return [tile * scale for tile in tiles]


@triton.jit
def _double_blocks(inverse, lower, apart, LEVEL: tl.constexpr):
    """From the inverse's diagonal blocks of 2^LEVEL rows to all of it, by block substitution."""
    for level in tl.static_range(LEVEL, 6):
        if 1 << level < lower.shape[-1]:
            coupling = tl.where(apart >> level == 1, dot(inverse, lower), 0.0)
            inverse += dot(coupling.to(lower.dtype), inverse).to(lower.dtype)
    return inverse


@triton.jit
def _invert(lower, DTYPE: tl.constexpr):
    """(I − lower)⁻¹, for a strictly lower triangular matrix or a batch of them."""
    size: tl.constexpr = lower.shape[-1]
    t = tl.arange(0, size)
    apart = t[:, None] ^ t  # below n within a diagonal block of n rows
    if size > 32:  # first the diagonal blocks of 16 as a batch, which skips the zeros around them
        tiled: tl.constexpr = (size // 16, 16, size // 16, 16)
        blocks = _invert(tl.sum(tl.reshape(tl.where(apart < 16, lower, 0.0), tiled), 2), DTYPE)
        repeated = tl.reshape(tl.broadcast_to(blocks[:, :, None, :], tiled), (size, size))
        inverse = _double_blocks(tl.where(apart < 16, repeated, 0.0), lower.to(DTYPE), apart, 4)
    else:
        pairs = tl.where(apart == 0, 1.0, tl.where(apart == 1, lower, 0.0))
        inverse = _double_blocks(pairs.to(DTYPE), lower.to(DTYPE), apart, 1)
    return inverse


@batch_kernel
def prepare_chunks(
    q, k, g, beta, a_log, dt_bias, scratch, decays, cu_seqlens, state_slots, has_state,
    tokens, sequences, num_decodes,
    q_stride, q_head_stride, k_stride, k_head_stride, g_stride, beta_stride,
    HEADS: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, KEY_TILES: tl.constexpr,
    CHUNK: tl.constexpr,
):  # fmt: skip
    """With `a_log`, the inputs are a Jet layer's raw projections, and are activated here."""
    head, first, count = chunk_place(
        tl.program_id(0), cu_seqlens, state_slots, has_state, tokens, sequences, num_decodes,
        HEADS, CHUNK,
    )  # fmt: skip
    if count <= 0:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    solving: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    raw: tl.constexpr = a_log is not None
    keys_width: tl.constexpr = KEY_TILES * BLOCK_K
    width: tl.constexpr = 3 * keys_width + CHUNK
    t = tl.arange(0, CHUNK)
    token, present = first + t, t < count

    log_decay = tl.load(g + token * g_stride + head, mask=present, other=0.0).to(tl.float32)
    strength = tl.load(beta + token * beta_stride + head, mask=present, other=0.0).to(tl.float32)
    keys = _normalized_rows(
        k + token * k_stride + head * k_head_stride, present, K, BLOCK_K, KEY_TILES, raw, KEY_SCALE
    )
    queries = _normalized_rows(
        q + token * q_stride + head * q_head_stride, present, K, BLOCK_K, KEY_TILES, raw, 1.0
    )
    if raw:
        log_decay, strength = gates(log_decay, strength, a_log + head, dt_bias + head)
    exponent = decay_exponent(log_decay, present)
    running, total = tl.cumsum(exponent, 0), tl.sum(exponent)
    tl.store(decays + tl.program_id(0), tl.exp2(total))

    rows = scratch + (first * HEADS + head) * width + t[:, None] * (HEADS * width)
    gamma, kept = tl.exp2(running)[:, None], present[:, None]
    for i in tl.static_range(KEY_TILES):
        tile = rows + i * BLOCK_K + tl.arange(0, BLOCK_K)
        tl.store(tile, _operand(queries[i] * gamma, dtype), mask=kept)
        tl.store(
            tile + keys_width, _operand(keys[i] * (gamma * (-1 / KEY_SCALE)), dtype), mask=kept
        )
    keys, queries = [x.to(solving) for x in keys], [x.to(solving) for x in queries]
    strength *= 1 / KEY_SCALE
    key_products = tl.zeros((CHUNK, CHUNK), tl.float32)
    query_products = tl.zeros((CHUNK, CHUNK), tl.float32)
    for i in tl.static_range(KEY_TILES):
        key_products = dot(keys[i], tl.trans(keys[i]), key_products)
        query_products = dot(queries[i], tl.trans(keys[i]), query_products)

    scores = tl.where(t[:, None] >= t, query_products, 0.0).to(solving)
    lower = tl.where(t[:, None] > t, (strength * (-1 / KEY_SCALE))[:, None] * key_products, 0.0)
    inverse = _invert(lower, solving)
    between = tl.where(t[:, None] >= t, tl.exp2(running[:, None] - running), 0.0)
    reads = between * dot(scores, inverse) * strength
    tl.store(rows + 3 * keys_width + t, _operand(reads, dtype), mask=kept)
    remaining = (tl.exp2(total - running) * strength)[:, None]
    for i in tl.static_range(KEY_TILES):
        tile = rows + 2 * keys_width + i * BLOCK_K + tl.arange(0, BLOCK_K)
        tl.store(tile, _operand(remaining * dot(tl.trans(inverse), keys[i]), dtype), mask=kept)


@batch_kernel
def scan_chunks(
    v, scratch, decays, state, out, cu_seqlens, state_slots, has_state,
    tokens, sequences, slots, num_decodes, v_stride, v_head_stride, out_stride, slot_stride,
    HEAD_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, KEY_TILES: tl.constexpr,
    CHUNK: tl.constexpr, V: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Tiles are [values, tokens], so the state and R are each product's left side."""
    sequence, head, first_row = scan_place(num_decodes, HEADS, V, BLOCK_V)
    start, end, slot, resumes = load_sequence(
        cu_seqlens, state_slots, has_state, sequence, sequences, tokens
    )
    malformed = is_malformed(cu_seqlens, sequences, tokens)
    if malformed | (slot < 0) | (slot >= slots) | (end - start < 2):
        return
    dtype: tl.constexpr = v.dtype.element_ty
    keys_width: tl.constexpr = KEY_TILES * BLOCK_K
    width: tl.constexpr = 3 * keys_width + CHUNK
    t, column, length = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K), end - start
    value = (first_row + tl.arange(0, BLOCK_V))[:, None]
    state += slot * slot_stride + head * HEAD_STRIDE + value * ROW_STRIDE + column
    tiles = ()
    for first in tl.static_range(0, K, BLOCK_K):
        wanted = resumes & (value < V) & (first + column < K)
        tiles += (tl.load(state + first, mask=wanted, other=0.0).to(tl.float32),)

    decays += first_chunk(start, sequence, num_decodes, CHUNK).to(tl.int64) * HEADS + head
    scratch += (start.to(tl.int64) * HEADS + head) * width
    v += (start.to(tl.int64) + t) * v_stride + head * v_head_stride + value
    out += (start.to(tl.int64) + t) * out_stride + head * V + value
    # Triton fetches only the products' operands ahead, so the loop does that for these two.
    next_decay, next_values = tl.load(decays), tl.load(v, (value < V) & (t < length), 0.0)
    for done in range(0, length, CHUNK):
        left, token = length - done, tl.cast(done, tl.int64)
        decay, residual = next_decay, next_values.to(tl.float32)
        decays += HEADS
        next_decay = tl.load(decays, mask=left > CHUNK, other=0.0)
        next_values = tl.load(v + (token + CHUNK) * v_stride, (value < V) & (t < left - CHUNK), 0.0)

        rows, present = scratch + t[:, None] * (HEADS * width), t[:, None] < left
        rounded = [_operand(tile, dtype) for tile in tiles]
        for i in tl.static_range(KEY_TILES):
            keys = tl.load(rows + keys_width + i * BLOCK_K + column, mask=present, other=0.0)
            residual = _product(rounded[i], tl.trans(keys), residual, dtype)
        result = tl.zeros((BLOCK_V, CHUNK), tl.float32)
        for i in tl.static_range(KEY_TILES):
            queries = tl.load(rows + i * BLOCK_K + column, mask=present, other=0.0)
            result = _product(rounded[i], tl.trans(queries), result, dtype)
        residual, updated = _operand(residual, dtype), ()
        for i in tl.static_range(KEY_TILES):
            writes = tl.load(rows + 2 * keys_width + i * BLOCK_K + column, mask=present, other=0.0)
            updated += (_product(residual, writes, tiles[i] * decay, dtype),)
        tiles = updated
        reads = tl.load(rows + 3 * keys_width + t, mask=present, other=0.0)
        result = round_to(_product(residual, tl.trans(reads), result, dtype) * K**-0.5, dtype)
        tl.store(out + token * out_stride, result, mask=(value < V) & (t < left))
        scratch += CHUNK * HEADS * width

    for i in tl.static_range(KEY_TILES):
        tile = round_to(tiles[i], state.dtype.element_ty)
        tl.store(state + i * BLOCK_K, tile, mask=(value < V) & (i * BLOCK_K + column < K))
