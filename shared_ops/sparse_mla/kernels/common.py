"""Which work a program of an attention kernel takes, in Triton and in Gluon alike.

The grid is (tokens × head blocks, splits). With more than one split, each program attends to a
range of its token's top-k columns (split-K), and `merge.py` joins the partial results.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.formats import page

LATENT = tl.constexpr(page.LATENT_DIM)
ROPE = tl.constexpr(page.ROPE_DIM)


class Queries(NamedTuple):
    q: Any
    token_stride: Any
    head_stride: Any


class Columns(NamedTuple):
    """One program's range of its token's slots."""

    indices: Any
    start: Any
    end: Any


@triton.jit
def job_place(job, heads, BLOCK_H: tl.constexpr):
    """The token and the first head of one place along the grid's first axis."""
    # A token's head blocks are neighbours, so they find each other's rows in the L2 cache.
    head_blocks = tl.cdiv(heads, BLOCK_H)
    return (job // head_blocks).to(tl.int64), job % head_blocks * BLOCK_H


@triton.jit
def program_place(cache, heads, split_size, BLOCK_H: tl.constexpr):
    """This program's token, its first head, and its columns."""
    token, first_head = job_place(tl.program_id(0), heads, BLOCK_H)
    return token, first_head, own_columns(cache, token, split_size)


@triton.jit
def own_columns(cache, token, split_size):
    start = tl.program_id(1) * split_size
    end = tl.minimum(start + split_size, cache.topk)
    if cache.lengths is not None:
        end = tl.minimum(end, tl.load(cache.lengths + token))
    return Columns(cache.indices + token * cache.indices_stride, start, end)


@triton.jit
def extra_columns(cache, extra, token, split_size):
    """This program's columns of a second cache, which count as following those of `cache`."""
    start = tl.program_id(1) * split_size - cache.topk
    end = tl.minimum(start + split_size, extra.topk)
    if extra.lengths is not None:
        end = tl.minimum(end, tl.load(extra.lengths + token))
    return Columns(extra.indices + token * extra.indices_stride, tl.maximum(start, 0), end)


@triton.jit
def load_slots(columns, wanted):
    return tl.load(columns.indices + wanted, mask=wanted < columns.end, other=-1)
