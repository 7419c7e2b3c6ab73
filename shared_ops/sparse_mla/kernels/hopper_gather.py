"""The producer of the sm90 kernels for plain rows, and what every format's producer shares.

A producer is `(ring, caches, selection, HAS_ROPE, RATIOS)`. It gathers the selected rows into
the ring, 64 a step, loading each step's slots one step ahead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from shared_ops.formats.addressing import locate
from shared_ops.runtime.gluon_helpers import let_next_kernel_start
from shared_ops.runtime.pipeline import acquire, commit
from shared_ops.sparse_mla.kernels.common import LATENT
from shared_ops.sparse_mla.kernels.groups import load_choosers
from shared_ops.sparse_mla.kernels.hopper_ring import (
    PAIRED_RING,
    ROWS,
    TILE_WIDTH,
    TILES,
    copy_rows,
    tile_of,
)
from shared_ops.sparse_mla.kernels.hopper_selection import locate_step, slots_of


@gluon.jit
def produce(ring, caches, selection, GATHER: gl.constexpr, HAS_ROPE: gl.constexpr):
    let_next_kernel_start()
    GATHER(ring, caches, selection, HAS_ROPE, False)


@gluon.constexpr_function
def row_layout(per_thread, threads_per_row, warps):
    lanes = [32 // threads_per_row, threads_per_row]
    return gl.BlockedLayout([1, per_thread], lanes, [warps, 1], [1, 0])


@gluon.jit
def _locate_whole(cache, slots):
    rows = locate(cache, slots)
    return rows.start[:, None], rows.valid


@gluon.jit
def rows_of(caches, selection, step, slots):
    return locate_step(caches, selection, step, slots, _locate_whole)


@gluon.jit
def store_biases(ring, stage, valid):
    ring.biases.index(stage).store(gl.where(valid, 0.0, -float("inf")))


@gluon.jit
def _copy_tile(ring, step, rows, valid, INDEX: gl.constexpr):
    copy_rows(tile_of(ring, step, INDEX), rows + INDEX * TILE_WIDTH, valid[:, None])


@gluon.jit
def gather_plain(ring, caches, selection, HAS_ROPE: gl.constexpr, RATIOS: gl.constexpr):
    if ring.tiles.shape[0] == PAIRED_RING:
        _gather_by_halves(ring, caches, selection, HAS_ROPE)
    else:
        _gather_whole_steps(ring, caches, selection, HAS_ROPE, False)


@gluon.jit
def gather_union(ring, caches, selection, HAS_ROPE: gl.constexpr, RATIOS: gl.constexpr):
    """Plain rows, with their choosers in place of the biases."""
    _gather_whole_steps(ring, caches, selection, HAS_ROPE, True)


@gluon.jit
def _gather_whole_steps(ring, caches, selection, HAS_ROPE: gl.constexpr, UNION: gl.constexpr):
    gl.static_assert(ring.tiles.shape[0] == 2 * TILES)
    layout: gl.constexpr = row_layout(8, 8, gl.num_warps())
    slots = slots_of(selection, selection.start, layout)
    offsets = gl.arange(0, ROWS, slots.type.layout)
    if UNION:
        choosers = load_choosers(caches[0], selection.columns[0], 0, offsets)
    for step in range(selection.start, selection.stop):
        rows, valid = rows_of(caches, selection, step, slots)
        slots = slots_of(selection, step + 1, layout)
        stage = acquire(ring.whole, step)
        if UNION:
            ring.biases.index(stage).store(choosers.to(gl.float32, bitcast=True))
            choosers = load_choosers(caches[0], selection.columns[0], (step + 1) * ROWS, offsets)
        else:
            store_biases(ring, stage, valid)
        if HAS_ROPE:
            copy_rows(ring.ropes.index(stage), rows + LATENT, valid[:, None])
        _copy_tile(ring, step, rows, valid, 0)
        _copy_tile(ring, step, rows, valid, 1)
        commit(ring.first_half, stage)
        _copy_tile(ring, step, rows, valid, 2)
        _copy_tile(ring, step, rows, valid, 3)
        commit(ring.whole, stage)


@gluon.jit
def _gather_by_halves(ring, caches, selection, HAS_ROPE: gl.constexpr):
    """A step's first tile goes to the spare place, and the others to the step before's."""
    layout: gl.constexpr = row_layout(8, 8, gl.num_warps())
    slots = slots_of(selection, selection.start, layout)
    rows, valid = rows_of(caches, selection, selection.start, slots)
    for step in range(selection.start, selection.stop):
        slots = slots_of(selection, step + 1, layout)
        _copy_tile(ring, step, rows, valid, 0)
        stage = acquire(ring.first_half, step)
        store_biases(ring, stage, valid)
        _copy_tile(ring, step, rows, valid, 1)
        commit(ring.first_half, stage)
        _copy_tile(ring, step, rows, valid, 2)
        acquire(ring.whole, step)
        _copy_tile(ring, step, rows, valid, 3)
        if HAS_ROPE:
            copy_rows(ring.ropes.index(stage), rows + LATENT, valid[:, None])
        commit(ring.whole, stage)
        rows, valid = rows_of(caches, selection, step + 1, slots)
