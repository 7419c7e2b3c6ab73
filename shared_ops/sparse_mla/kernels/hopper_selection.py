"""Which rows each step of an sm90 kernel gathers: those of the first cache, then of any second.

A step's rows all come from one cache. `caches` is `(cache, extra)`, and like a `KernelCache` it
must be passed on whole, never assigned. Other tuples have one entry for each cache in use.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from shared_ops.formats.addressing import is_valid
from shared_ops.runtime.gluon_helpers import THREADS, pinned, uniform
from shared_ops.sparse_mla.kernels.common import extra_columns, load_slots, own_columns
from shared_ops.sparse_mla.kernels.hopper_ring import ROWS

_SCAN = gl.constexpr(2048)
_SCAN_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0]))


class Selection(NamedTuple):
    """One token's columns, and the ring's steps that gather them."""

    columns: Any
    start: Any
    turn: Any  # the first step in the second cache
    stop: Any


@gluon.jit
def columns_of(caches, token, split_size, HAS_EXTRA: gl.constexpr):
    columns = (own_columns(caches[0], token, split_size),)
    if HAS_EXTRA:
        columns = (columns[0], extra_columns(caches[0], caches[1], token, split_size))
    return columns


@gluon.jit
def _scanned_columns(first):
    threads = pinned(gl.arange(0, THREADS, gl.SliceLayout(0, _SCAN_LAYOUT)))
    turns = gl.arange(0, _SCAN // THREADS, gl.SliceLayout(1, _SCAN_LAYOUT))
    return (first + threads)[None, :] + THREADS * turns[:, None]


@gluon.jit
def _scan(columns, first):
    return load_slots(columns, _scanned_columns(columns.start + first))


@gluon.jit
def start_scanning(columns):
    """For `select`. Ask early, so that the slots have arrived by then."""
    slots = ()
    for i in gl.static_range(len(columns)):
        slots += (_scan(columns[i], 0),)
    return slots


@gluon.jit
def _count_steps(cache, columns, first_slots):
    """The steps up to the last valid column. Short requests end in a long run of −1."""
    counts = _scanned_columns(1)
    last = gl.where(is_valid(cache, first_slots), counts, 0)
    for first in range(_SCAN, columns.end - columns.start, _SCAN):
        last = gl.where(is_valid(cache, _scan(columns, first)), first + counts, last)
    return uniform(gl.cdiv(gl.max(gl.max(last, 0), 0), ROWS))


@gluon.jit
def select(caches, columns, scanned, start):
    turn = start + _count_steps(caches[0], columns[0], scanned[0])
    stop = turn
    if len(columns) > 1:
        stop += _count_steps(caches[1], columns[1], scanned[1])
    return Selection(columns, gl.to_tensor(start), turn, stop)


@gluon.jit
def slots_of(selection, step, LAYOUT: gl.constexpr):
    """To go with the rows of a tile in LAYOUT. Past the last step, none is valid."""
    columns, start = selection.columns[0], selection.start
    if len(selection.columns) > 1 and step >= selection.turn:
        columns, start = selection.columns[1], selection.turn
    wanted = (step - start) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return load_slots(columns, columns.start + wanted)


@gluon.jit
def locate_step(caches, selection, step, slots, LOCATE: gl.constexpr):
    """`LOCATE(cache, slots)`, in the cache that this step reads."""
    if len(selection.columns) > 1 and step >= selection.turn:
        found = LOCATE(caches[1], slots)
    else:
        found = LOCATE(caches[0], slots)
    return found
