"""The producer of the sm90 kernels for fp8_dsv4 rows.

An e4m3 value times a power of two is exact in bfloat16. So it applies the scales itself, and the
consumers see plain rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from shared_ops.formats import fp8_dsv4
from shared_ops.formats.addressing import locate
from shared_ops.formats.fp8_dsv4 import locate_parts, scale_of
from shared_ops.runtime.pipeline import (
    acquire,
    commit_copies,
    commit_stores,
    commit_stores_together,
)
from shared_ops.sparse_mla.kernels.common import LATENT, ROPE
from shared_ops.sparse_mla.kernels.hopper_gather import row_layout, store_biases
from shared_ops.sparse_mla.kernels.hopper_gather_fp8 import widen
from shared_ops.sparse_mla.kernels.hopper_ring import (
    MATRIX_LAYOUT,
    ROWS,
    TILE_LAYOUT,
    TILE_WIDTH,
    TILES,
    copy_rows,
    tile_of,
)
from shared_ops.sparse_mla.kernels.hopper_selection import locate_step, slots_of

_GROUP = gl.constexpr(fp8_dsv4.SCALE_GROUP)
_GROUPS = gl.constexpr((LATENT - ROPE) // _GROUP)  # of e4m3 values. The rope is one more.
_HALF = gl.constexpr(LATENT // 2 // _GROUP)  # the groups in the first two tiles


@gluon.jit
def gather_fp8_dsv4(ring, caches, selection, HAS_ROPE: gl.constexpr, RATIOS: gl.constexpr):
    """A step's bytes wait in shared memory, in two halves. One is on its way at all times.

    Each thread reads back only the bytes that it copied.
    """
    layout: gl.constexpr = _layout_of(gl.int32, gl.num_warps())
    staged = ()  # apart, or Triton puts a barrier between their copies
    for _ in gl.static_range(_GROUPS):
        staged += (gl.allocate_shared_memory(gl.int32, [ROWS, _GROUP // 4], MATRIX_LAYOUT),)
    staged += (gl.allocate_shared_memory(gl.bfloat16, [ROWS, ROPE], TILE_LAYOUT),)

    slots = slots_of(selection, selection.start, layout)
    rows, scales, valid = locate_step(caches, selection, selection.start, slots, _locate)
    slots = slots_of(selection, selection.start + 1, layout)
    exponents = gl.load(scales, valid, 0)
    _fetch(staged, rows, valid, 0)
    _fetch(staged, rows, valid, _HALF)
    for step in range(selection.start, selection.stop):
        rows, scales, next_valid = locate_step(caches, selection, step + 1, slots, _locate)
        slots = slots_of(selection, step + 2, layout)
        next_exponents = gl.load(scales, next_valid, 0)

        stored = _read_back(staged, 0)
        stage = acquire(ring.whole, step)
        store_biases(ring, stage, valid)
        # Before the next fetch, or the barriers would wait for that too.
        commit_copies(ring.first_half, stage)
        commit_copies(ring.whole, stage)
        _fetch(staged, rows, next_valid, 0)
        _store_widened(ring, step, stored, exponents, 0)
        commit_stores(ring.first_half, stage)

        stored = _read_back(staged, _HALF)
        _fetch(staged, rows, next_valid, _HALF)
        if ring.tiles.shape[0] < 2 * TILES:
            acquire(ring.whole, step + 1)  # the step before has left the other two tiles
        _store_widened(ring, step, stored, exponents, _HALF)
        commit_stores_together(ring.whole, stage, step + 1 == selection.stop)
        exponents, valid = next_exponents, next_valid
    async_copy.wait_group(0)


@gluon.constexpr_function
def _layout_of(dtype, warps):
    """Four threads take 64 bytes of a row."""
    return row_layout(128 // dtype.primitive_bitwidth, 4, warps)


@gluon.jit
def _locate(cache, slots):
    """The address of each row's values, that of its eight bytes of scales, and if it is valid."""
    rows = locate(cache, slots)
    values, scales = locate_parts(cache, rows)
    return values, scales.to(gl.pointer_type(gl.int64)), rows.valid


@gluon.jit
def _copy(staged, start, valid):
    layout: gl.constexpr = _layout_of(staged.dtype, gl.num_warps())
    start = start.to(gl.pointer_type(staged.dtype))[:, None]
    start = gl.convert_layout(start, layout, assert_trivial=True)
    copy_rows(staged, start, gl.convert_layout(valid[:, None], layout, assert_trivial=True))


@gluon.jit
def _fetch(staged, rows, valid, FIRST: gl.constexpr):
    for group in gl.static_range(FIRST, FIRST + _HALF):
        _copy(staged[group], rows + group * _GROUP, valid)
    async_copy.commit_group()


@gluon.jit
def _read_back(staged, FIRST: gl.constexpr):
    """Waits for the half that was asked for first."""
    async_copy.wait_group(1)
    stored = ()
    for group in gl.static_range(FIRST, FIRST + _HALF):
        stored += (staged[group].load(_layout_of(staged[group].dtype, gl.num_warps())),)
    return stored


@gluon.jit
def _store_widened(ring, step, stored, exponents, FIRST: gl.constexpr):
    for group in gl.static_range(FIRST, FIRST + _HALF):
        values = stored[group - FIRST]
        if group < _GROUPS:
            scales = scale_of((exponents >> 8 * group).to(gl.int32) & 0xFF)
            values = widen(values, scales.to(gl.bfloat16)[:, None])
        tile = tile_of(ring, step, group * _GROUP // TILE_WIDTH)
        tile.slice(group * _GROUP % TILE_WIDTH, _GROUP, 1).store(values)
