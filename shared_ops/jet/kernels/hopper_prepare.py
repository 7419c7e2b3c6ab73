"""`prepare_chunks` on sm90, for chunks of 64 tokens in bfloat16. chunked.py has the formulas.

A program is one warpgroup, for one head of one chunk. Explicit layouts spare the portable kernel's
conversions, and let every load start at once. The scratch holds reads, γ q, k and writesᵀ K, and
`decays` every token's γ, so the scan applies γ to k itself.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from shared_ops.jet.kernels.chunked import KEY_SCALE, chunk_place, decay_exponent
from shared_ops.jet.kernels.common import gates, inverse_length, silu
from shared_ops.jet.kernels.hopper_common import (
    SQUARE,
    TILE,
    batch_kernel,
    key_columns,
    new_tiles,
    operand,
    tile_rows,
    triangle_rows,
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
def _store(rows, tile):
    pointers, present = rows
    gl.store(pointers, gl.convert_layout(tile.to(gl.bfloat16), pointers.type.layout), present)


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
    """Leave (I + lower)⁻¹ in `squares.index(1)`, by the portable `_double_blocks`' steps."""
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


@gluon.jit
def _written_keys(inverse, keys, running, strengths, total):
    """A tile of writesᵀ K. The decays come last, as they need float32's range."""
    width: gl.constexpr = keys.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])
    down: gl.constexpr = gl.SliceLayout(1, layout)
    remaining = gl.exp2(total - running.load(down)) * strengths.load(down)
    zeros = gl.zeros([TILE, width], gl.float32, layout)
    return remaining[:, None] * warpgroup_mma(inverse.permute((1, 0)), keys, zeros, use_acc=False)


@batch_kernel
def hopper_prepare_chunks(
    q, k, g, beta, a_log, dt_bias, scratch, decays, cu_seqlens, state_slots, has_state,
    tokens, sequences, num_decodes,
    q_stride, q_head_stride, k_stride, k_head_stride, g_stride, beta_stride,
    HEADS: gl.constexpr, K: gl.constexpr, BLOCK_K: gl.constexpr, KEY_TILES: gl.constexpr,
    CHUNK: gl.constexpr, WIDTH: gl.constexpr,
):  # fmt: skip
    gl.static_assert(CHUNK == TILE)
    head, first, count = chunk_place(
        cu_seqlens, state_slots, has_state, tokens, sequences, num_decodes, HEADS, CHUNK
    )
    if count <= 0:
        return
    raw: gl.constexpr = a_log is not None
    stride: gl.constexpr = HEADS * WIDTH
    # All allocated up front, so that no address serves tiles of two widths (see tuning.chunks).
    tiles = ()
    for i in gl.static_range(KEY_TILES):
        tiles += (new_tiles(gl.float16, 2, BLOCK_K >> i),)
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
    strengths.store(strength * (1 / KEY_SCALE))

    scratch += first * stride + head * WIDTH
    keys = _unit_rows(keys, raw)
    for i in gl.static_range(KEY_TILES):
        tiles[i].index(0).store((keys[i] * KEY_SCALE).to(gl.float16))
        target = scratch + key_columns(i, BLOCK_K)[1]
        _store(tile_rows(target, stride, count, BLOCK_K >> i, _LANES), keys[i])
    queries = _unit_rows(queries, raw)
    barrier()
    gamma = gl.exp2(running.load(gl.SliceLayout(1, queries[0].type.layout)))[:, None]
    for i in gl.static_range(KEY_TILES):
        tiles[i].index(1).store(queries[i].to(gl.float16))
        target = scratch + key_columns(i, BLOCK_K)[0]
        _store(tile_rows(target, stride, count, BLOCK_K >> i, _LANES), queries[i] * gamma)
    fence_and_sync()
    key_products, query_products = _against_keys(tiles, 0), _against_keys(tiles, 1)

    down: gl.constexpr = gl.SliceLayout(1, SQUARE)
    across: gl.constexpr = gl.SliceLayout(0, SQUARE)
    row, column = gl.arange(0, TILE, down)[:, None], gl.arange(0, TILE, across)[None, :]
    causal = (row >= column).to(gl.float32)
    key_products, query_products = warpgroup_mma_wait(0, deps=(key_products, query_products))
    scores = operand(causal * query_products, gl.float16, causal)
    # The diagonal is left in: `_invert` only reads blocks below it.
    lower = (strengths.load(down) * (1 / KEY_SCALE))[:, None] * causal * key_products
    _invert(lower, row ^ column, squares)
    reads = warpgroup_mma(scores, squares.index(1), gl.zeros_like(lower), use_acc=False)
    running_across, strength_across = running.load(across)[None, :], strengths.load(across)[None, :]
    # Above the diagonal `reads` is zero, so there the factor need only be finite.
    between = gl.exp2(gl.minimum(running.load(down)[:, None] - running_across, 127.0))
    _store(triangle_rows(scratch, stride, count), reads * between * strength_across)
    for i in gl.static_range(KEY_TILES):
        writes = _written_keys(squares.index(1), tiles[i].index(0), running, strengths, total)
        target = scratch + key_columns(i, BLOCK_K)[2]
        _store(tile_rows(target, stride, count, BLOCK_K >> i, 8 >> i), writes)
