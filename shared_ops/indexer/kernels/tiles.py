"""Top-k's tiles: [threads, width], where each thread holds a run of neighbouring scores.

Packing a tile's chosen scores in order then takes one scan over the threads. Triton would spread a
whole tile's load or store across a warp's lanes, so both are made a few columns at a time.
A thread's `marks` are a word with a bit for each of its scores.
"""

import triton
import triton.language as tl

from shared_ops.indexer.kernels.heads import halves


@triton.jit
def side_by_side(left, right):
    both = tl.permute(tl.join(left, right), (0, 2, 1))
    return tl.reshape(both, (left.shape[0], 2 * left.shape[1]))


@triton.jit
def load_runs(source, starts, lengths, WIDTH: tl.constexpr):
    """Whole 16-byte vectors from `source + starts`. What lies past a run's length is undefined."""
    if WIDTH == 4:
        offsets = (starts // 4 * 4)[:, None] + tl.arange(0, 4)[None, :]
        runs = tl.load(source + offsets, lengths[:, None] > 0)
    else:
        left = load_runs(source, starts, lengths, WIDTH // 2)
        right = load_runs(source, starts + WIDTH // 2, lengths - WIDTH // 2, WIDTH // 2)
        runs = side_by_side(left, right)
    return runs


@triton.jit
def within(lengths, WIDTH: tl.constexpr):
    return tl.arange(0, WIDTH)[None, :] < lengths[:, None]


@triton.jit
def mark(flags):
    bits = tl.full((1, 1), 1, tl.uint32) << tl.arange(0, flags.shape[1])[None, :].to(tl.uint32)
    return tl.sum(tl.where(flags, bits, 0), 1)


@triton.jit
def count_marks(marks):
    """How many each thread has, and how many the threads before it have."""
    marks -= (marks >> 1) & 0x55555555
    marks = (marks & 0x33333333) + ((marks >> 2) & 0x33333333)
    sizes = ((((marks + (marks >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)
    return sizes, tl.cumsum(sizes) - sizes


@triton.jit
def first_marks(marks, wanted):
    """The tile's first marks, up to `wanted` of them."""
    sizes, earlier = count_marks(marks)
    later = marks
    for taken in range(tl.max(tl.minimum(wanted - earlier, sizes))):
        later = tl.where(earlier + taken < wanted, later & (later - 1), later)
    return marks ^ later


@triton.jit
def store_marked(target, places, values, marks):
    """Each thread's marked values side by side, from its place on. Returns where they end."""
    if values.shape[1] == 1:
        tl.store(target + places, tl.reshape(values, places.shape), marks & 1 != 0)
        places += (marks & 1).to(tl.int32)
    else:
        left, right = halves(values)
        places = store_marked(target, places, left, marks)
        places = store_marked(target, places, right, marks >> left.shape[1])
    return places
