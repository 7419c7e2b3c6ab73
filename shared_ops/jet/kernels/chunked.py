"""The gated delta rule a chunk of tokens at a time, for sequences of more than one token.

Within a chunk, let γ be the decay since its start, D[t, s] = γ[t] / γ[s] for s ≤ t, and
T = (I + strictly_lower(β K Kᵀ))⁻¹ β. With S the state at the chunk's start:

    R = V − γ K Sᵀ                              what the state does not predict
    O = γ Q Sᵀ + reads R,                       reads = D ∘ (lower(Q Kᵀ) T)
    S = γ[last] S + (writes R)ᵀ K,              writes = T diag(D[last])

`prepare_chunks` does all that is free of S, with a program for each chunk and head. `scan_chunks`
is then the only serial step: a program keeps some rows of S in registers and walks a sequence's
chunks. Per token and head, the scratch row between them holds γ q, k, reads and writes. Keys are
split into a tile of BLOCK_K columns and, with two KEY_TILES, one of half that, so that K = 96 is
not padded to 128.

T is made of cosines alone, so it can be solved in float16. Whatever scales with S, V or a decay
keeps float32's range: it is multiplied as bfloat16, or as TF32 where the inputs are float16.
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


@triton.jit
def first_chunk(start, sequence, num_decodes, CHUNK: tl.constexpr):
    """Where a sequence's chunks are numbered from. This leaves gaps, but needs no table."""
    return (start // CHUNK + sequence - num_decodes).to(tl.int32)


@triton.jit
def chunk_place(
    cu_seqlens, state_slots, has_state, tokens, sequences, num_decodes,
    HEADS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """This program's head, first token and tokens left in its sequence: none if it has no work."""
    index, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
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
def _key_columns(TILE: tl.constexpr, BLOCK_K: tl.constexpr):
    return TILE * BLOCK_K + tl.arange(0, BLOCK_K >> TILE)


@triton.jit
def _unit_rows(
    rows, present, K: tl.constexpr, BLOCK_K: tl.constexpr, KEY_TILES: tl.constexpr,
    ACTIVATE: tl.constexpr,
):  # fmt: skip
    tiles, squares = (), tl.zeros(present.shape, tl.float32)
    for i in tl.static_range(KEY_TILES):
        column = _key_columns(i, BLOCK_K)
        tile = tl.load(rows[:, None] + column, mask=present[:, None] & (column < K), other=0.0)
        tile = silu(tile.to(tl.float32)) if ACTIVATE else tile.to(tl.float32)
        tiles += (tile,)
        squares += tl.sum(tile * tile, 1)
    scale = inverse_length(squares)[:, None]
    return [_operand(tile * scale, rows.dtype.element_ty) for tile in tiles]


@triton.jit
def _invert(lower, CHUNK: tl.constexpr):
    """(I + lower)⁻¹ by block substitution, doubling the inverted diagonal blocks at each step."""
    t = tl.arange(0, CHUNK)
    apart = t[:, None] ^ t  # below `size` within a diagonal block of that size
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower.to(tl.float32), 0.0))
    inverse = inverse.to(lower.dtype)
    for level in tl.static_range(1, 6):
        if 1 << level < CHUNK:
            coupling = tl.where(apart >> level == 1, -dot(inverse, lower), 0.0)
            inverse += dot(coupling.to(lower.dtype), inverse).to(lower.dtype)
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
        cu_seqlens, state_slots, has_state, tokens, sequences, num_decodes, HEADS, CHUNK
    )
    if count <= 0:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    solving: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    raw: tl.constexpr = a_log is not None
    keys_width: tl.constexpr = BLOCK_K + (KEY_TILES - 1) * BLOCK_K // 2
    t = tl.arange(0, CHUNK)
    token, present = first + t, t < count

    log_decay = tl.load(g + token * g_stride + head, mask=present, other=0.0).to(tl.float32)
    strength = tl.load(beta + token * beta_stride + head, mask=present, other=0.0).to(tl.float32)
    keys = _unit_rows(
        k + token * k_stride + head * k_head_stride, present, K, BLOCK_K, KEY_TILES, raw
    )
    queries = _unit_rows(
        q + token * q_stride + head * q_head_stride, present, K, BLOCK_K, KEY_TILES, raw
    )
    if raw:
        log_decay, strength = gates(log_decay, strength, a_log + head, dt_bias + head)
    exponent = decay_exponent(log_decay, present)
    running = tl.cumsum(exponent, 0)
    gamma = tl.exp2(running)
    tl.store(decays + tl.program_id(0).to(tl.int64) * CHUNK + t, gamma)

    rows = scratch + (token[:, None] * HEADS + head) * (2 * keys_width + 2 * CHUNK)
    key_products = tl.zeros((CHUNK, CHUNK), tl.float32)
    query_products = tl.zeros((CHUNK, CHUNK), tl.float32)
    for i in tl.static_range(KEY_TILES):
        column = _key_columns(i, BLOCK_K)
        decayed = _operand(queries[i].to(tl.float32) * gamma[:, None], dtype)
        tl.store(rows + column, decayed, mask=present[:, None])
        tl.store(rows + keys_width + column, keys[i], mask=present[:, None])
        key_products = _product(keys[i], tl.trans(keys[i]), key_products, dtype)
        query_products = _product(queries[i], tl.trans(keys[i]), query_products, dtype)

    scores = tl.where(t[:, None] >= t, query_products, 0.0).to(solving)
    lower = tl.where(t[:, None] > t, strength[:, None] * key_products, 0.0)
    inverse = _invert(lower.to(solving), CHUNK)
    between = tl.where(t[:, None] >= t, tl.exp2(running[:, None] - running), 0.0)
    reads = between * dot(scores, inverse) * strength
    writes = inverse.to(tl.float32) * (tl.exp2(tl.sum(exponent) - running) * strength)
    tl.store(rows + 2 * keys_width + t, _operand(reads, dtype), mask=present[:, None])
    tl.store(rows + 2 * keys_width + CHUNK + t, _operand(writes, dtype), mask=present[:, None])


@batch_kernel
def scan_chunks(
    v, scratch, decays, state, out, cu_seqlens, state_slots, has_state,
    tokens, sequences, slots, num_decodes, v_stride, v_head_stride, out_stride, slot_stride,
    HEAD_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, KEY_TILES: tl.constexpr,
    CHUNK: tl.constexpr, V: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Tiles are [values, tokens], so the state and R feed the tensor cores from registers."""
    sequence, head, first_row = scan_place(num_decodes, HEADS, V, BLOCK_V)
    start, end, slot, resumes = load_sequence(
        cu_seqlens, state_slots, has_state, sequence, sequences, tokens
    )
    malformed = is_malformed(cu_seqlens, sequences, tokens)
    if malformed | (slot < 0) | (slot >= slots) | (end - start < 2):
        return
    dtype: tl.constexpr = v.dtype.element_ty
    keys_width: tl.constexpr = BLOCK_K + (KEY_TILES - 1) * BLOCK_K // 2
    width: tl.constexpr = 2 * keys_width + 2 * CHUNK
    t = tl.arange(0, CHUNK)
    value = (first_row + tl.arange(0, BLOCK_V))[:, None]
    state += slot * slot_stride + head * HEAD_STRIDE + value * ROW_STRIDE
    tiles = ()
    for i in tl.static_range(KEY_TILES):
        column = _key_columns(i, BLOCK_K)
        wanted = resumes & (value < V) & (column < K)
        tiles += (tl.load(state + column, mask=wanted, other=0.0).to(tl.float32),)

    decays += (first_chunk(start, sequence, num_decodes, CHUNK).to(tl.int64) * HEADS + head) * CHUNK
    scratch += (start.to(tl.int64) * HEADS + head) * width
    v += start.to(tl.int64) * v_stride + head * v_head_stride
    out += start.to(tl.int64) * out_stride + head * V
    next_decay = tl.load(decays + CHUNK - 1)
    for done in range(0, end - start, CHUNK):
        present = t < end - start - done
        rows = scratch + t[:, None] * (HEADS * width)
        real = (value < V) & present
        values = tl.load(v + t.to(tl.int64) * v_stride + value, mask=real, other=0.0)
        gamma = tl.load(decays + t)
        decay = next_decay
        decays += HEADS * CHUNK
        next_decay = tl.load(decays + CHUNK - 1, mask=done + CHUNK < end - start, other=0.0)

        keys, rounded = (), [_operand(tile, dtype) for tile in tiles]
        recalled = tl.zeros((BLOCK_V, CHUNK), tl.float32)
        for i in tl.static_range(KEY_TILES):
            column = keys_width + _key_columns(i, BLOCK_K)
            keys += (tl.load(rows + column, mask=present[:, None], other=0.0),)
            recalled = _product(rounded[i], tl.trans(keys[i]), recalled, dtype)
        result = tl.zeros((BLOCK_V, CHUNK), tl.float32)
        for i in tl.static_range(KEY_TILES):
            queries = tl.load(rows + _key_columns(i, BLOCK_K), mask=present[:, None], other=0.0)
            result = _product(rounded[i], tl.trans(queries), result, dtype)
        residual = _operand(values.to(tl.float32) - gamma * recalled, dtype)
        reads = tl.load(rows + 2 * keys_width + t, mask=present[:, None], other=0.0)
        writes = tl.load(rows + 2 * keys_width + CHUNK + t, mask=present[:, None], other=0.0)
        result = _product(residual, tl.trans(reads), result, dtype)
        written = _operand(_product(residual, tl.trans(writes), None, dtype), dtype)
        updated = ()
        for i in tl.static_range(KEY_TILES):
            updated += (_product(written, keys[i], tiles[i] * decay, dtype),)
        tiles = updated
        result = round_to(result * K**-0.5, dtype)
        tl.store(out + t.to(tl.int64) * out_stride + value, result, mask=real)
        scratch += CHUNK * HEADS * width
        v += CHUNK * tl.cast(v_stride, tl.int64)
        out += CHUNK * tl.cast(out_stride, tl.int64)

    for i in tl.static_range(KEY_TILES):
        column = _key_columns(i, BLOCK_K)
        tile = round_to(tiles[i], state.dtype.element_ty)
        tl.store(state + column, tile, mask=(value < V) & (column < K))
