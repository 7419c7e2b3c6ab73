"""`prepare_chunks` on sm90, for chunks of 64 tokens in bfloat16. chunked.py has the formulas.

A program is one warpgroup, for one head of one chunk. Explicit layouts spare the portable kernel's
conversions, and let every load start at once. The scratch holds reads, writes, γ q and k, and
`decays` every token's γ, so the scan applies γ and writes itself.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from shared_ops.jet.kernels.chunked import chunk_place, decay_exponent
from shared_ops.jet.kernels.common import gates, inverse_length, silu
from shared_ops.jet.kernels.hopper_common import (
    SQUARE,
    TILE,
    batch_kernel,
    key_columns,
    new_tiles,
    operand,
    tile_rows,
)
from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.gluon_helpers import VECTOR_LAYOUT, fence_and_sync

_LANES = gl.constexpr(4)  # to a row, in both key tiles, so that they share a layout
_IN_EVERY_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))


@gluon.jit
def _add(a, b):
    return a + b


@gluon.jit
def _load(x, stride, count, K: gl.constexpr, BLOCK_K: gl.constexpr, KEY_TILES: gl.constexpr):
    tiles = ()
    for i in gl.static_range(KEY_TILES):
        pointers, present = tile_rows(x + i * BLOCK_K, stride, count, BLOCK_K >> i, _LANES)
        column = i * BLOCK_K + gl.arange(0, BLOCK_K >> i, gl.SliceLayout(0, pointers.type.layout))
        tiles += (gl.load(pointers, present & (column[None, :] < K), 0.0),)
    return tiles


@gluon.jit
def _unit_rows(tiles, ACTIVATE: gl.constexpr):
    tiles = [tile.to(gl.float32) for tile in tiles]
    if ACTIVATE:
        tiles = [silu(tile) for tile in tiles]
    squares = gl.sum(tiles[0] * tiles[0], 1)
    for i in gl.static_range(1, len(tiles)):
        squares += gl.sum(tiles[i] * tiles[i], 1)
    scale = inverse_length(squares)[:, None]
    return [tile * scale for tile in tiles]


@gluon.jit
def _store(target, stride, count, tile, LANES: gl.constexpr):
    pointers, present = tile_rows(target, stride, count, tile.shape[1], LANES)
    rounded = gl.convert_layout(tile.to(target.dtype.element_ty), pointers.type.layout)
    gl.store(pointers, rounded, present)


@gluon.jit
def _against_keys(tiles, SIDE: gl.constexpr):
    """Start the product of the keys (side 0) or the queries (side 1) with the keys."""
    total = gl.zeros([TILE, TILE], gl.float32, SQUARE)
    for i in gl.static_range(len(tiles)):
        keys = tiles[i].index(0).permute((1, 0))
        total = warpgroup_mma(tiles[i].index(SIDE), keys, total, use_acc=i > 0, is_async=True)
    return total


@gluon.jit
def _invert(lower, apart, squares):
    """(I + lower)⁻¹, as the portable `_double_blocks`. Also leaves it in `squares.index(1)`."""
    zeros = gl.zeros([TILE, TILE], gl.float32, SQUARE)
    squares.index(0).store((-lower).to(gl.float16))
    inverse = gl.where(apart == 0, 1.0, gl.where(apart == 1, -lower, 0.0)).to(gl.float16)
    for level in gl.static_range(1, 7):
        barrier()
        squares.index(1).store(inverse)
        fence_and_sync()
        if level < 6:
            left = operand(inverse, gl.float16, zeros)
            coupling = warpgroup_mma(left, squares.index(0), zeros, use_acc=False)
            coupling = operand(gl.where(apart >> level == 1, coupling, 0.0), gl.float16, zeros)
            inverse += warpgroup_mma(coupling, squares.index(1), zeros, use_acc=False).to(
                gl.float16
            )
    return inverse.to(gl.float32)


@batch_kernel
def hopper_prepare_chunks(
    q, k, g, beta, a_log, dt_bias, scratch, decays, cu_seqlens, state_slots, has_state,
    tokens, sequences, num_decodes,
    q_stride, q_head_stride, k_stride, k_head_stride, g_stride, beta_stride,
    HEADS: gl.constexpr, K: gl.constexpr, BLOCK_K: gl.constexpr, KEY_TILES: gl.constexpr,
    CHUNK: gl.constexpr,
):  # fmt: skip
    gl.static_assert(CHUNK == TILE)
    head, first, count = chunk_place(
        cu_seqlens, state_slots, has_state, tokens, sequences, num_decodes, HEADS, CHUNK
    )
    if count <= 0:
        return
    dtype: gl.constexpr = scratch.dtype.element_ty
    raw: gl.constexpr = a_log is not None
    keys_width: gl.constexpr = BLOCK_K + (KEY_TILES - 1) * BLOCK_K // 2
    stride: gl.constexpr = HEADS * 2 * (keys_width + TILE)
    # All allocated up front, so that no address serves tiles of two widths (see tuning.chunks).
    tiles = ()
    for i in gl.static_range(KEY_TILES):
        tiles += (new_tiles(dtype, 2, BLOCK_K >> i),)
    squares = new_tiles(gl.float16, 2, TILE)
    vectors = gl.allocate_shared_memory(gl.float32, [2, TILE], VECTOR_LAYOUT)
    running, strengths = vectors.index(0), vectors.index(1)

    t = gl.arange(0, TILE, _IN_EVERY_WARP)
    log_decay = gl.load(g + (first + t) * g_stride + head, t < count, 0.0).to(gl.float32)
    strength = gl.load(beta + (first + t) * beta_stride + head, t < count, 0.0).to(gl.float32)
    keys = _load(
        k + first * k_stride + head * k_head_stride, k_stride, count, K, BLOCK_K, KEY_TILES
    )
    queries = _load(
        q + first * q_stride + head * q_head_stride, q_stride, count, K, BLOCK_K, KEY_TILES
    )
    if raw:
        log_decay, strength = gates(log_decay, strength, a_log + head, dt_bias + head)
    exponent = decay_exponent(log_decay, t < count)
    total, sums = gl.sum(exponent, 0), gl.associative_scan(exponent, 0, _add)
    gl.store(decays + gl.program_id(0).to(gl.int64) * TILE + t, gl.exp2(sums))
    running.store(sums)
    strengths.store(strength)

    scratch += first * stride + head * (stride // HEADS)
    keys = _unit_rows(keys, raw)
    for i in gl.static_range(KEY_TILES):
        tiles[i].index(0).store(keys[i].to(dtype))
        _store(scratch + key_columns(i, BLOCK_K)[1], stride, count, keys[i], _LANES)
    queries = _unit_rows(queries, raw)
    barrier()
    gamma = gl.exp2(running.load(gl.SliceLayout(1, queries[0].type.layout)))[:, None]
    for i in gl.static_range(KEY_TILES):
        tiles[i].index(1).store(queries[i].to(dtype))
        _store(scratch + key_columns(i, BLOCK_K)[0], stride, count, queries[i] * gamma, _LANES)
    fence_and_sync()
    key_products, query_products = _against_keys(tiles, 0), _against_keys(tiles, 1)

    down: gl.constexpr = gl.SliceLayout(1, SQUARE)
    across: gl.constexpr = gl.SliceLayout(0, SQUARE)
    row, column = gl.arange(0, TILE, down)[:, None], gl.arange(0, TILE, across)[None, :]
    causal = (row >= column).to(gl.float32)
    key_products, query_products = warpgroup_mma_wait(0, deps=(key_products, query_products))
    scores = operand(causal * query_products, gl.float16, causal)
    # The diagonal is left in: `_invert` only reads blocks below it.
    inverse = _invert(strengths.load(down)[:, None] * causal * key_products, row ^ column, squares)
    reads = warpgroup_mma(scores, squares.index(1), gl.zeros_like(inverse), use_acc=False)
    running_across, strength_across = running.load(across)[None, :], strengths.load(across)[None, :]
    # Above the diagonal `reads` is zero, so there the factor need only be finite.
    between = gl.exp2(gl.minimum(running.load(down)[:, None] - running_across, 127.0))
    _store(scratch, stride, count, reads * between * strength_across, 8)
    writes = inverse * (gl.exp2(total - running_across) * strength_across)
    _store(scratch + TILE, stride, count, writes, 8)
