"""The producer of the sm90 kernels for fp8_ds_mla rows, and for fp8_nope's, their first part.

It widens the e4m3 values to bfloat16 without their scales, which is exact, and puts the scales
beside them in the ring. With RATIOS, it also stores each tile's scale over the next one's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from shared_ops.formats import fp8_ds_mla, fp8_nope
from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.pipeline import (
    acquire,
    commit_copies,
    commit_stores,
    commit_stores_together,
)
from shared_ops.sparse_mla.kernels.hopper_gather import row_layout, rows_of, store_biases
from shared_ops.sparse_mla.kernels.hopper_ring import ROWS, TILE_WIDTH, TILES, copy_rows, tile_of
from shared_ops.sparse_mla.kernels.hopper_selection import slots_of

_SCALE_GROUP = gl.constexpr(fp8_nope.SCALE_GROUP)
_SCALES_OFFSET = gl.constexpr(fp8_nope.SCALES_OFFSET)
_ROPE_OFFSET = gl.constexpr(fp8_ds_mla.ROPE_OFFSET)

# fp8 bytes move four to a word. Reading them in another order than they were copied in, from
# rows whose halves alternate, keeps both that and the widened stores free of bank conflicts.
_STAGED_WORDS = gl.constexpr(gl.SwizzledSharedLayout(16, 1, 2, [1, 0]))
_LEAST_SCALE = gl.constexpr(1e-20)  # stands in for zero in a ratio of scales

# Four e4m3 bytes to four bfloat16. The conversion keeps NaN, which shifting the bits would not, but
# gives only float16. In float32, the upper half of each value is all of it.
_WIDEN_TEXT = """
.reg .b16 zeros, half<4>;
.reg .b32 low, high, wide<4>;
mov.b32 {half0, half1}, $4;
cvt.rn.f16x2.e4m3x2 low, half0;
cvt.rn.f16x2.e4m3x2 high, half1;
mov.b32 {half0, half1}, low;
mov.b32 {half2, half3}, high;
cvt.f32.f16 wide0, half0;
cvt.f32.f16 wide1, half1;
cvt.f32.f16 wide2, half2;
cvt.f32.f16 wide3, half3;
mov.b32 {zeros, half0}, wide0;
mov.b32 {zeros, half1}, wide1;
mov.b32 {zeros, half2}, wide2;
mov.b32 {zeros, half3}, wide3;
"""
_SCALE_TEXT = """
.reg .b32 factor;
mov.b32 factor, {$5, $5};
mov.b32 low, {half0, half1};
mov.b32 high, {half2, half3};
mul.rn.bf16x2 low, low, factor;
mul.rn.bf16x2 high, high, factor;
mov.b32 {half0, half1}, low;
mov.b32 {half2, half3}, high;
"""
_RESULT_TEXT = "mov.b16 $0, half0; mov.b16 $1, half1; mov.b16 $2, half2; mov.b16 $3, half3;"
_WIDEN = gl.constexpr("{" + _WIDEN_TEXT + _RESULT_TEXT + "}")
_WIDEN_AND_SCALE = gl.constexpr("{" + _WIDEN_TEXT + _SCALE_TEXT + _RESULT_TEXT + "}")


@gluon.jit
def gather_fp8_ds_mla(ring, caches, selection, HAS_ROPE: gl.constexpr, RATIOS: gl.constexpr):
    """The next step's bytes arrive in shared memory while this step's are widened.

    Plain loads would pass through the L1 cache, which what is left of it cannot hold.
    """
    gl.static_assert(_SCALE_GROUP == TILE_WIDTH, "the ring holds one scale for each tile of a row")
    staged = gl.allocate_shared_memory(gl.int32, [TILES, ROWS, TILE_WIDTH // 4], _STAGED_WORDS)
    layout: gl.constexpr = row_layout(8, 8, gl.num_warps())
    slots = slots_of(selection, selection.start, layout)
    rows, valid = rows_of(caches, selection, selection.start, slots)
    _fetch_bytes(staged, rows, valid)
    scales, following = _load_scales(rows, valid)
    slots = slots_of(selection, selection.start + 1, layout)
    for step in range(selection.start, selection.stop):
        stage = acquire(ring.whole, step)
        store_biases(ring, stage, valid)
        if HAS_ROPE:
            ropes = (rows + _ROPE_OFFSET).to(gl.pointer_type(gl.bfloat16))
            copy_rows(ring.ropes.index(stage), ropes, valid[:, None])
        _store_scales(ring, stage, scales, following, RATIOS)
        # Before the next fetch, or the barriers would wait for that too.
        commit_copies(ring.first_half, stage)
        commit_copies(ring.whole, stage)
        async_copy.wait_group(0)
        barrier()
        words = ()
        for tile in gl.static_range(TILES):
            words += (staged.index(tile).load(row_layout(4, 4, gl.num_warps())),)
        barrier()
        rows, valid = rows_of(caches, selection, step + 1, slots)
        _fetch_bytes(staged, rows, valid)
        scales, following = _load_scales(rows, valid)
        slots = slots_of(selection, step + 2, layout)
        for tile in gl.static_range(2):
            tile_of(ring, step, tile).store(widen(words[tile]))
        commit_stores(ring.first_half, stage)
        if ring.tiles.shape[0] < 2 * TILES:
            acquire(ring.whole, step + 1)  # the step before has left the other two tiles
        for tile in gl.static_range(2, TILES):
            tile_of(ring, step, tile).store(widen(words[tile]))
        commit_stores_together(ring.whole, stage, step + 1 == selection.stop)
    async_copy.wait_group(0)


@gluon.jit
def _fetch_bytes(staged, rows, valid):
    by_words: gl.constexpr = row_layout(4, 8, gl.num_warps())
    words = gl.convert_layout(rows.to(gl.pointer_type(gl.int32)), by_words, assert_trivial=True)
    wanted = gl.convert_layout(valid[:, None], by_words, assert_trivial=True)
    for tile in gl.static_range(TILES):
        copy_rows(staged.index(tile), words + tile * TILE_WIDTH // 4, wanted)
    async_copy.commit_group()


@gluon.jit
def _load_scales(rows, valid):
    """Each tile's scale, and the next tile's or 1."""
    by_scales: gl.constexpr = row_layout(1, 8, gl.num_warps())
    scales = (rows + _SCALES_OFFSET).to(gl.pointer_type(gl.float32))
    tiles = gl.arange(0, TILES, gl.SliceLayout(0, by_scales))[None, :]
    scales = gl.convert_layout(scales, by_scales, assert_trivial=True) + tiles
    wanted = gl.convert_layout(valid[:, None], by_scales, assert_trivial=True)
    return gl.load(scales, wanted, 1.0), gl.load(scales + 1, wanted & (tiles + 1 < TILES), 1.0)


@gluon.jit
def _store_scales(ring, stage, scales, following, RATIOS: gl.constexpr):
    ring.scales.index(stage).store(scales.permute(1, 0))
    if RATIOS:
        scales = gl.where(gl.abs(scales) < _LEAST_SCALE, _LEAST_SCALE, scales)
        following = gl.where(gl.abs(following) < _LEAST_SCALE, _LEAST_SCALE, following)
        ring.ratios.index(stage).store((scales / following).permute(1, 0))


@gluon.jit
def widen(words, scales=None):
    """int32 [rows, n] to bfloat16 [rows, 4n], times any bfloat16 `scales`."""
    a, b, c, d = gl.inline_asm_elementwise(
        _WIDEN if scales is None else _WIDEN_AND_SCALE,
        "=h,=h,=h,=h,r" if scales is None else "=h,=h,=h,=h,r,h",
        [words] if scales is None else [words, scales],
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), is_pure=True, pack=1,
    )  # fmt: skip
    return gl.join(gl.join(a, c), gl.join(b, d)).reshape([words.shape[0], 4 * words.shape[1]])
