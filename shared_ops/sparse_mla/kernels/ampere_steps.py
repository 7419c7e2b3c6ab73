"""The pieces of a step of `ampere.py`'s loops: a gather, two products and the softmax between."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from shared_ops.formats.addressing import locate
from shared_ops.runtime.gluon_compat import async_load
from shared_ops.runtime.gluon_helpers import VECTOR_LAYOUT
from shared_ops.sparse_mla.kernels.ampere_tiles import (
    QUARTERS,
    across,
    copy_ropes,
    dims_of,
    load_factors,
    new_ropes,
    rope_operand,
    slots_of,
    softmax_layout,
    softmax_step,
    step_shape,
    swizzled,
)
from shared_ops.sparse_mla.kernels.common import LATENT, Columns
from shared_ops.sparse_mla.kernels.groups import choosers_of, keep_chosen


class Stage(NamedTuple):
    latents: Any  # [quarters, rows, 128]
    ropes: Any  # [rows, 64]
    choosers: Any  # [rows]: a bit for each token that attends to the row


class Exchange(NamedTuple):
    """What the warps hand each other in a step."""

    logits: Any  # [quarters, heads, rows]
    weights: Any  # [heads, rows]
    factors: Any  # [heads]: a step's decay, and at last the output's factor


class Softmax(NamedTuple):
    sums: Any  # [quarters, heads, 128]
    top: Any  # [heads]
    totals: Any  # [heads, rows], summed over the rows at the end


@gluon.jit
def new_stages(dtype: gl.constexpr, STAGES: gl.constexpr):
    ROWS: gl.constexpr = step_shape(gl.num_warps()).rows
    layout: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [2, 1, 0])
    return Stage(
        gl.allocate_shared_memory(dtype, [STAGES, QUARTERS, ROWS, LATENT // QUARTERS], layout),
        new_ropes(dtype, STAGES),
        gl.allocate_shared_memory(gl.int32, [STAGES, ROWS], VECTOR_LAYOUT),
    )


@gluon.jit
def stage_at(stages, at):
    return Stage(stages.latents.index(at), stages.ropes.index(at), stages.choosers.index(at))


@gluon.jit
def new_exchange(dtype: gl.constexpr, BLOCK_H: gl.constexpr):
    ROWS: gl.constexpr = step_shape(gl.num_warps()).rows
    return Exchange(
        gl.allocate_shared_memory(
            gl.float32, [QUARTERS, BLOCK_H, ROWS], swizzled(gl.float32, ROWS, 3)
        ),
        gl.allocate_shared_memory(dtype, [BLOCK_H, ROWS], swizzled(dtype, ROWS, 2)),
        gl.allocate_shared_memory(gl.float32, [BLOCK_H], VECTOR_LAYOUT),
    )


@gluon.jit
def load_picks(cache, columns, step, GROUP: gl.constexpr):
    """A step's slots and, for a union, their choosers."""
    picks = (slots_of(columns, step),)
    if GROUP > 1:
        choosers = Columns(choosers_of(cache, columns), columns.start, columns.end)
        picks += (slots_of(choosers, step),)
    return picks


@gluon.jit
def start_gathering(stage, cache, picks, HAS_ROPE: gl.constexpr):
    """As one commit group. Rows that are not valid become zeros."""
    layout: gl.constexpr = step_shape(gl.num_warps()).latent_copy
    rows = locate(cache, picks[0])
    stage.choosers.store(gl.where(rows.valid, picks[1] if len(picks) > 1 else 1, 0))
    sources = across(rows.start, layout) + dims_of(LATENT, layout)
    async_load(stage.latents, sources, across(rows.valid, layout), cache_modifier=".cg")
    if HAS_ROPE:
        copy_ropes(stage.ropes, rows.start + LATENT, rows.valid)
    async_copy.commit_group()


@gluon.jit
def partial_logits(q, stage):
    STEP: gl.constexpr = step_shape(gl.num_warps())
    logits = gl.zeros([QUARTERS, q[0].shape[1], STEP.rows], gl.float32, STEP.product)
    logits = mma_v2(q[0], stage.latents.permute((0, 2, 1)).load(STEP.right), logits)
    if len(q) > 1:
        logits = mma_v2(q[1], rope_operand(stage.ropes), logits)
    return logits


@gluon.jit
def load_logits(exchange, stage, scale, bits, GROUP: gl.constexpr):
    """[heads, rows], with −inf where a head does not attend."""
    all_quarters: gl.constexpr = softmax_layout(exchange.logits.shape[1], gl.num_warps())
    logits = gl.sum(exchange.logits.load(all_quarters), 0) * scale
    choosers = stage.choosers.load(gl.SliceLayout(0, logits.type.layout))
    if GROUP > 1:
        return keep_chosen(logits, choosers, bits)
    else:
        return gl.where(choosers[None, :] != 0, logits, -float("inf"))


@gluon.jit
def weigh(softmax, logits, exchange):
    top = gl.maximum(softmax.top, gl.max(logits, 1))
    totals, decay, weights = softmax_step(logits, softmax.totals, softmax.top, top)
    exchange.weights.store(weights.to(exchange.weights.dtype))
    exchange.factors.store(decay)
    return Softmax(softmax.sums, top, totals)


@gluon.jit
def load_values(stage):
    return stage.latents.load(step_shape(gl.num_warps()).right)


@gluon.jit
def accumulate(softmax, exchange, values):
    decay = load_factors(exchange.factors)
    weights = exchange.weights.load(gl.SliceLayout(0, step_shape(gl.num_warps()).left))[None, :, :]
    weights = weights.broadcast_to([QUARTERS, weights.shape[1], weights.shape[2]])
    return Softmax(mma_v2(weights, values, softmax.sums * decay), softmax.top, softmax.totals)
