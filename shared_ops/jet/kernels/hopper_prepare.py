"""`prepare_chunks` on sm90, for chunks of 64 tokens in bfloat16. chunked.py has the formulas.

A program is one warpgroup, for one head of one chunk. Explicit layouts spare the portable kernel's
conversions, and let every load start at once. The scratch holds reads, γ q, k and writesᵀ K, and
`decays` every token's γ, so the scan applies γ to k itself.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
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
_BLOCK_PER_WARP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))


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
def _block_product(a, b):
    a = gl.convert_layout(a.to(gl.float16), gl.DotOperandLayout(0, _BLOCK_PER_WARP, 2))
    b = gl.convert_layout(b.to(gl.float16), gl.DotOperandLayout(1, _BLOCK_PER_WARP, 2))
    return mma_v2(a, b, gl.zeros(a.shape, gl.float32, _BLOCK_PER_WARP))


@gluon.jit
def _invert_diagonal(lower, apart):
    """`_invert` for the diagonal's blocks of 16. Each lies in one warp, so none waits."""
    blocks = gl.sum(gl.where(apart < 16, -lower, 0.0).reshape(4, 16, 4, 16), 2)
    blocks = gl.convert_layout(blocks, _BLOCK_PER_WARP, assert_trivial=True)
    plane: gl.constexpr = gl.SliceLayout(0, _BLOCK_PER_WARP)
    row = gl.arange(0, 16, gl.SliceLayout(1, plane))[:, None]
    within = (row ^ gl.arange(0, 16, gl.SliceLayout(0, plane))[None, :])[None, :, :]
    inverse = gl.where(within == 0, 1.0, gl.where(within == 1, blocks, 0.0)).to(gl.float16)
    for level in gl.static_range(1, 4):
        coupling = gl.where(within >> level == 1, _block_product(inverse, blocks), 0.0)
        inverse += _block_product(coupling, inverse).to(gl.float16)
    spread: gl.constexpr = lower.reshape(4, 16, 4, 16).type.layout
    inverse = gl.convert_layout(inverse, gl.SliceLayout(2, spread), assert_trivial=True)
    inverse = inverse[:, :, None, :].broadcast_to(4, 16, 4, 16).reshape(TILE, TILE)
    return gl.where(apart < 16, gl.convert_layout(inverse, SQUARE, assert_trivial=True), 0.0)


@gluon.jit
def _invert(lower, apart, squares):
    """Leave (I + lower)⁻¹ in `squares.index(1)`, by the portable `_double_blocks`' steps."""
    zeros = gl.zeros([TILE, TILE], gl.float32, SQUARE)
    squares.index(0).store((-lower).to(gl.float16))
    inverse = _invert_diagonal(lower, apart)
    for level in gl.static_range(4, 7):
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
def _solved_keys(inverse, keys):
    """Start a tile of Tᵀ K."""
    width: gl.constexpr = keys.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])
    zeros = gl.zeros([TILE, width], gl.float32, layout)
    return warpgroup_mma(inverse.permute((1, 0)), keys, zeros, use_acc=False, is_async=True)


@gluon.jit
def _stage(spent, tile):
    """Put a result in a float16 tile that no product needs, to be read back in whole rows."""
    spent.store(tile.to(gl.bfloat16).to(gl.float16, bitcast=True))


@gluon.jit
def _store_staged(rows, staged):
    pointers, present = rows
    gl.store(pointers, staged.load(pointers.type.layout).to(gl.bfloat16, bitcast=True), present)


@batch_kernel
def hopper_prepare_chunks(
    q, k, g, beta, a_log, dt_bias, scratch, decays, cu_seqlens, state_slots, has_state,
    tokens, sequences, num_decodes,
    q_stride, q_head_stride, k_stride, k_head_stride, g_stride, beta_stride,
    HEADS: gl.constexpr, K: gl.constexpr, BLOCK_K: gl.constexpr, KEY_TILES: gl.constexpr,
    CHUNK: gl.constexpr, WIDTH: gl.constexpr,
):  # fmt: skip
    gl.static_assert(CHUNK == TILE)
    # Last chunk first, so that the scan starts on scratch that is still in L2.
    program = gl.num_programs(0) - 1 - gl.program_id(0)
    head, first, count = chunk_place(
        program, cu_seqlens, state_slots, has_state, tokens, sequences, num_decodes, HEADS, CHUNK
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
    gl.store(decays + program.to(gl.int64) * TILE + t, gl.exp2(sums))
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
    inverse = squares.index(1)
    reads = warpgroup_mma(scores, inverse, gl.zeros_like(lower), use_acc=False, is_async=True)
    solved = ()
    for i in gl.static_range(KEY_TILES):
        solved += (_solved_keys(inverse, tiles[i].index(0)),)
    running_across, strength_across = running.load(across)[None, :], strengths.load(across)[None, :]
    # Above the diagonal `reads` is zero, so there the factor need only be finite.
    between = gl.exp2(gl.minimum(running.load(down)[:, None] - running_across, 127.0))
    # The decays come last, as they need float32's range.
    remaining = (gl.exp2(total - running.load(down)) * strengths.load(down))[:, None]
    reads = warpgroup_mma_wait(KEY_TILES, deps=(reads,)) * between * strength_across
    _stage(squares.index(0), reads)
    for i in gl.static_range(KEY_TILES):
        writes = warpgroup_mma_wait(KEY_TILES - 1 - i, deps=(solved[i],))
        writes *= gl.convert_layout(remaining, writes.type.layout, assert_trivial=True)
        _stage(tiles[i].index(1), writes)
    barrier()
    _store_staged(triangle_rows(scratch, stride, count), squares.index(0))
    for i in gl.static_range(KEY_TILES):
        target = scratch + key_columns(i, BLOCK_K)[2]
        _store_staged(tile_rows(target, stride, count, BLOCK_K >> i, 8 >> i), tiles[i].index(1))
