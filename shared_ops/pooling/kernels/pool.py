"""Gated pooling. One launch reads the state, and another writes it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from shared_ops.rope.kernels.rope import norm_and_rope
from shared_ops.runtime.launch import unspecialized
from shared_ops.runtime.triton_helpers import round_to


@unspecialized("positions", "request_ids", "tokens")
class Batch(NamedTuple):
    """`data` is the values: inside a kernel, a tuple has a `values` of its own."""

    data: Any
    scores: Any
    data_stride: Any
    scores_stride: Any
    positions: Any
    request_ids: Any
    tokens: Any


@unspecialized("blocks", "table", "requests", "pages", "request_stride", "page_stride")
class KernelState(NamedTuple):
    data: Any
    scores: Any
    data_block_stride: Any
    data_stride: Any
    scores_block_stride: Any
    scores_stride: Any
    blocks: Any
    table: Any
    requests: Any
    pages: Any
    request_stride: Any
    page_stride: Any


@triton.jit
def _request_and_position(batch, token):
    inside = (token >= 0) & (token < batch.tokens)
    request = tl.load(batch.request_ids + token, mask=inside, other=-1)
    position = tl.load(batch.positions + token, mask=inside, other=-1)
    return request.to(tl.int64), position.to(tl.int64)


@triton.jit
def _holds(batch, token, request, position):
    """Whether that row of the batch is this position of this request."""
    its_request, its_position = _request_and_position(batch, token)
    return (its_request == request) & (its_position == position)


@triton.jit
def _is_live(state, request, position):
    return (position >= 0) & (request >= 0) & (request < state.requests)


@triton.jit
def _locate(state, request, position, wanted, ROWS: tl.constexpr, PAGE: tl.constexpr):
    """Pointers to the state's rows for these positions, and whether each has one."""
    page = position // PAGE if PAGE > 0 else tl.zeros_like(position)
    entry = state.table + request * state.request_stride + page * state.page_stride
    block = tl.load(entry, mask=wanted & (page < state.pages), other=-1).to(tl.int64)
    row = position % ROWS
    values = state.data + block * state.data_block_stride + row * state.data_stride
    scores = state.scores + block * state.scores_block_stride + row * state.scores_stride
    return values, scores, (block >= 0) & (block < state.blocks)


@triton.jit
def _members(inputs, saved, fresh, kept):
    """NaN where a member is neither in the batch nor in the state."""
    new = tl.load(inputs, mask=fresh).to(tl.float32)
    old = tl.load(saved, mask=kept).to(tl.float32)
    return tl.where(fresh, new, tl.where(kept, old, float("nan")))


@triton.jit
def pool_groups(
    batch, state, bias, bias_stride, steps, out,
    RATIO: tl.constexpr, MEMBERS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr,
    ROWS: tl.constexpr, PAGE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program takes one token. If that closes a group, an online softmax pools the members."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    request, position = _request_and_position(batch, token)
    entry = tl.zeros((1, BLOCK_D), tl.float32)
    if _is_live(state, request, position) & ((position + 1) % RATIO == 0):
        peak = tl.full((1, BLOCK_D), float("-inf"), tl.float32)
        total = tl.zeros((1, BLOCK_D), tl.float32)
        for first in range(0, MEMBERS, BLOCK_M):
            member = first + tl.arange(0, BLOCK_M)[:, None]
            source, earlier = token + member - (MEMBERS - 1), position + member - (MEMBERS - 1)
            present = (member < MEMBERS) & (earlier >= 0)
            fresh = present & _holds(batch, source, request, earlier)
            old_values, old_scores, kept = _locate(
                state, request, earlier, present & ~fresh, ROWS, PAGE
            )
            # With overlap, the later group's members give their second halves.
            at = (member // RATIO) * DIM + column  # [BLOCK_M, BLOCK_D]
            real = present & (column < DIM)
            new_values = batch.data + source * batch.data_stride
            new_scores = batch.scores + source * batch.scores_stride
            values = _members(new_values + at, old_values + at, fresh & real, kept & real)
            scores = _members(new_scores + at, old_scores + at, fresh & real, kept & real)
            place = (member % RATIO).to(tl.int64)
            scores += tl.load(bias + place * bias_stride + at, mask=real).to(tl.float32)
            values, scores = tl.where(real, values, 0.0), tl.where(real, scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 0)[None, :])
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            weights, rescale = tl.exp(scores - shift), tl.exp(peak - shift)
            entry = entry * rescale + tl.sum(weights * values, 0)[None, :]
            total = total * rescale + tl.sum(weights, 0)[None, :]
            peak = new_peak
        entry /= tl.where(column < DIM, total, 1.0)
        start = tl.full((1, 1), 1 - RATIO, tl.int64) + position
        entry = norm_and_rope(entry, start, steps, DIM, PAIRS, False)
    tl.store(out + token * DIM + column, round_to(entry, out.dtype.element_ty), column < DIM)


@triton.jit
def save_members(
    batch, state,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    """Of a step's tokens that share a row of a ring, only the last is written."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    request, position = _request_and_position(batch, token)
    superseded = _holds(batch, token + ROWS, request, position + ROWS)
    if PAGE > 0:
        superseded &= position % PAGE + ROWS < PAGE
    wanted = _is_live(state, request, position) & ~superseded
    values, scores, found = _locate(state, request, position, wanted, ROWS, PAGE)
    column = tl.arange(0, BLOCK_W)[None, :]
    real, row = found[:, None] & (column < WIDTH), token[:, None]
    new_values = tl.load(batch.data + row * batch.data_stride + column, real)
    new_scores = tl.load(batch.scores + row * batch.scores_stride + column, real)
    tl.store(values[:, None] + column, new_values.to(values.dtype.element_ty), real)
    tl.store(scores[:, None] + column, new_scores.to(scores.dtype.element_ty), real)
