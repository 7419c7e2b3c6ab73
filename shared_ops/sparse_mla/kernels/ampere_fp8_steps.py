"""The pieces of a step of `ampere_fp8.py`'s loop: a gather, two products and the softmax."""

from typing import Any, NamedTuple

import numpy as np
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from shared_ops.formats import fp8_ds_mla, fp8_nope
from shared_ops.formats.addressing import is_valid, locate
from shared_ops.runtime.e4m3 import KEY_GAIN
from shared_ops.runtime.gluon_compat import async_load, barrier
from shared_ops.runtime.gluon_helpers import VECTOR_LAYOUT
from shared_ops.sparse_mla.kernels.ampere_tiles import (
    QUARTERS,
    across,
    copy_ropes,
    dims_of,
    new_ropes,
    rope_operand,
    softmax_layout,
    softmax_step,
    step_shape,
    swizzled,
)
from shared_ops.sparse_mla.kernels.common import LATENT

_SCALE_GROUP = gl.constexpr(fp8_nope.SCALE_GROUP)
_SCALES_OFFSET = gl.constexpr(fp8_nope.SCALES_OFFSET)
_ROPE_OFFSET = gl.constexpr(fp8_ds_mla.ROPE_OFFSET)
PAIRS = gl.constexpr(fp8_nope.SCALE_GROUP // 2)  # of a quarter
_HEADROOM = gl.constexpr(8.0)  # in base 2; bfloat16 weights lose no precision to it
_BITS_OF_ONE = gl.constexpr(0x3F800000)


def _decoder(kind: str, mantissa_bits: int, factor: int) -> gl.constexpr:
    """PTX from two pairs of e4m3 bytes to their low bytes' values and their high bytes'.

    Each byte is sign-extended, shifted into the fields of the 16-bit `kind`, cleared of its spare
    signs, and multiplied by the number whose bits are `factor`.
    """
    shift, twice = mantissa_bits - 3, 0x10001
    text = f".reg .b32 x<2>, factor, zero; mov.b32 factor, {factor * twice:#x};"
    text += "mov.b32 zero, 0x80008000;"
    for part, selector in enumerate((0xA280, 0xB391)):
        text += f"prmt.b32 x{part}, $2, 0, {selector:#x}; shl.b32 x{part}, x{part}, {shift};"
        text += f"and.b32 x{part}, x{part}, {(0x8000 | 0x7F << shift) * twice:#x};"
    text += f"fma.rn.{kind}x2 $0, x0, factor, zero; fma.rn.{kind}x2 $1, x1, factor, zero;"
    return gl.constexpr("{" + text + "}")


_KEYS = _decoder("f16", 10, int(np.float16(2**8 * KEY_GAIN.value).view(np.uint16)))
_VALUES = _decoder("bf16", 7, 0x7B80)  # 2¹²⁰
_NATIVE_KEYS = gl.constexpr(
    "{.reg .b32 sorted; .reg .b16 low, high; prmt.b32 sorted, $2, 0, 0x3120;"
    "mov.b32 {low, high}, sorted; cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high;}"
)


class Buffers(NamedTuple):
    pairs: Any  # [stages] of [quarters, rows, 64]
    scales: Any  # [stages] of [quarters, rows, 1]
    ropes: Any  # [stages] of [rows, 64]
    slots: Any  # [stages] of [rows]
    refills: Any  # [stages] of [rows]: the slots that the stage takes next
    logits: Any  # [quarters, heads, rows]
    weights: Any  # [quarters, heads, rows], times the rows' scales
    decays: Any  # [heads]


class Softmax(NamedTuple):
    """The weights are relative to `ceiling`: `top` itself or, if LAZY, a little more."""

    top: Any  # [heads]
    ceiling: Any  # [heads]
    totals: Any  # [heads, rows], summed over the rows at the end


@gluon.jit
def new_buffers(BLOCK_H: gl.constexpr, STAGES: gl.constexpr):
    gl.static_assert(_SCALE_GROUP * QUARTERS == LATENT)
    ROWS: gl.constexpr = step_shape(gl.num_warps()).rows
    return Buffers(
        gl.allocate_shared_memory(
            gl.uint16, [STAGES, QUARTERS, ROWS, PAIRS], swizzled(gl.uint16, PAIRS, 3)
        ),
        gl.allocate_shared_memory(
            gl.float32, [STAGES, QUARTERS, ROWS, 1], gl.SwizzledSharedLayout(1, 1, 1, [1, 0, 2])
        ),
        new_ropes(gl.bfloat16, STAGES),
        gl.allocate_shared_memory(gl.int32, [STAGES, ROWS], VECTOR_LAYOUT),
        gl.allocate_shared_memory(gl.int32, [STAGES, ROWS], VECTOR_LAYOUT),
        gl.allocate_shared_memory(
            gl.float32, [QUARTERS, BLOCK_H, ROWS], swizzled(gl.float32, ROWS, 3)
        ),
        gl.allocate_shared_memory(
            gl.bfloat16, [QUARTERS, BLOCK_H, ROWS], swizzled(gl.bfloat16, ROWS, 3)
        ),
        gl.allocate_shared_memory(gl.float32, [BLOCK_H], VECTOR_LAYOUT),
    )


@gluon.jit
def _copy(tile, rows, OFFSET: gl.constexpr, layout: gl.constexpr):
    start = across(rows.start + OFFSET, layout).to(gl.pointer_type(tile.dtype))
    sources = start + dims_of(QUARTERS * tile.shape[2], layout)
    # Only copies of 16 bytes can bypass the L1 cache.
    modifier: gl.constexpr = ".cg" if tile.shape[2] > 1 else ".ca"
    async_load(tile, sources, across(rows.valid, layout), cache_modifier=modifier)


@gluon.jit
def _refill_columns(buffers, columns, step):
    """Those that follow `step` in its stage."""
    STEP: gl.constexpr = step_shape(gl.num_warps())
    first = columns.start + (step + buffers.refills.shape[0]) * STEP.rows
    return first + gl.arange(0, STEP.rows, STEP.slots)


@gluon.jit
def _refill_slots(buffers, stage, columns, step):
    slots = buffers.refills.index(stage).load(step_shape(gl.num_warps()).slots)
    return gl.where(_refill_columns(buffers, columns, step) < columns.end, slots, -1)


@gluon.jit
def start_gathering(buffers, stage, cache, columns, step, slots, HAS_ROPE: gl.constexpr):
    """Rows that are not valid become zeros."""
    STEP: gl.constexpr = step_shape(gl.num_warps())
    buffers.slots.index(stage).store(slots)
    wanted = _refill_columns(buffers, columns, step)
    async_load(buffers.refills.index(stage), columns.indices + wanted, wanted < columns.end)
    rows = locate(cache, slots)
    _copy(buffers.pairs.index(stage), rows, 0, STEP.latent_copy)
    _copy(buffers.scales.index(stage), rows, _SCALES_OFFSET, STEP.scale_copy)
    if HAS_ROPE:
        copy_ropes(buffers.ropes.index(stage), rows.start + _ROPE_OFFSET, rows.valid)
    async_copy.commit_group()


@gluon.jit
def _decode_keys(pairs, NATIVE: gl.constexpr):
    text: gl.constexpr = _NATIVE_KEYS if NATIVE else _KEYS
    return gl.inline_asm_elementwise(
        text, "=r,=r,r", [pairs], (gl.float16, gl.float16), is_pure=True, pack=2
    )


@gluon.jit
def _decode_values(pairs):
    return gl.inline_asm_elementwise(
        _VALUES, "=r,=r,r", [pairs], (gl.bfloat16, gl.bfloat16), is_pure=True, pack=2
    )


@gluon.jit
def _scales(buffers, stage, layout: gl.constexpr):
    """[quarters, 1, rows]"""
    return buffers.scales.index(stage).permute((0, 2, 1)).load(layout)


@gluon.jit
def partial_logits(q, cache, buffers, stage):
    STEP: gl.constexpr = step_shape(gl.num_warps())
    pairs = buffers.pairs.index(stage).permute((0, 2, 1)).load(STEP.right)
    even, odd = _decode_keys(pairs, cache.NATIVE_E4M3)
    logits = gl.zeros([QUARTERS, q[0].shape[1], STEP.rows], gl.float32, STEP.product)
    logits = mma_v2(q[1], odd, mma_v2(q[0], even, logits))
    logits = logits * _scales(buffers, stage, STEP.product) * q[2]
    if len(q) > 3:
        logits = mma_v2(q[3], rope_operand(buffers.ropes.index(stage)), logits)
    return logits


@gluon.jit
def first_half(
    cache, columns, step, q, buffers, stage, following, scale, softmax, LAZY: gl.constexpr
):
    """Also returns the next step's logits, this one's values, and the slots for its stage."""
    STEP: gl.constexpr = step_shape(gl.num_warps())
    top, ceiling, totals = softmax
    all_quarters: gl.constexpr = softmax_layout(top.shape[0], gl.num_warps())
    async_copy.wait_group(buffers.pairs.shape[0] - 2)
    barrier()
    logits = gl.sum(buffers.logits.load(all_quarters), 0)
    valid = is_valid(cache, buffers.slots.index(stage).load(gl.SliceLayout(0, totals.type.layout)))
    refill = _refill_slots(buffers, stage, columns, step)
    next_logits = partial_logits(q, cache, buffers, following)
    # An infinity becomes NaN: a logit of −inf would drop its row in silence.
    logits = (logits * 0.0 + logits) * scale
    logits = gl.where(valid[None, :], logits, -float("inf"))
    top = gl.maximum(top, gl.max(logits, 1))
    raised = gl.where(top > ceiling, top + _HEADROOM, ceiling) if LAZY else top
    totals, decay, weights = softmax_step(logits, totals, ceiling, raised)
    scaled = weights[None, :, :] * _scales(buffers, stage, all_quarters)
    pairs = buffers.pairs.index(stage).load(STEP.right)
    buffers.weights.store(scaled.to(gl.bfloat16))
    buffers.decays.store(decay)
    return Softmax(top, raised, totals), next_logits, pairs, refill


@gluon.jit
def has_decay(buffers):
    """Each warp reads every head's, and compares their bits in one instruction."""
    by_lanes: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    decays = buffers.decays.load(gl.SliceLayout(0, by_lanes))
    return gl.min(decays.to(gl.int32, bitcast=True), 0) < _BITS_OF_ONE


@gluon.jit
def load_weights(buffers):
    return buffers.weights.load(step_shape(gl.num_warps()).left)


@gluon.jit
def decayed(sums, decays):
    return sums[0] * decays, sums[1] * decays


@gluon.jit
def accumulate(sums, weights, pairs, decays=1.0):
    even, odd = _decode_values(pairs)
    return mma_v2(weights, even, sums[0] * decays), mma_v2(weights, odd, sums[1] * decays)
