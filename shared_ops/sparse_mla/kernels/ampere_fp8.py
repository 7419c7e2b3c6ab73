"""The kernel of `ampere.py` for fp8_ds_mla rows, and for fp8_nope's, their first part.

A warp's quarter of a row is one scale group. The e4m3 values stay in shared memory as pairs, and in
each product one thread decodes a value, for all the heads. Even and odd values take a product each.
The arithmetic is the portable kernel's: float16 keys, in which a NaN byte overflows, bfloat16
values, and float32 scales on the logits and the weights. From sm89 on, the GPU converts the keys.

A step has two halves, with a barrier before each. The first takes this step's softmax beside the
next step's logits, and reads the last of its stage. The second refills that stage beside the
weighted sum.

The slots come through the stages too. A plain load would queue behind the gathers before it, and
every step would wait for it, however many stages were in flight.
"""

from typing import Any, NamedTuple

import numpy as np
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from shared_ops.formats import fp8_ds_mla, fp8_nope
from shared_ops.formats.addressing import is_valid, locate
from shared_ops.runtime.e4m3 import KEY_GAIN, power_of_two_scale
from shared_ops.runtime.gluon_compat import async_load, barrier
from shared_ops.runtime.gluon_helpers import VECTOR_LAYOUT
from shared_ops.runtime.triton_helpers import LOG2_E
from shared_ops.sparse_mla.kernels.ampere_tiles import (
    QUARTERS,
    across,
    copy_ropes,
    count_steps,
    dims_of,
    heads_of,
    load_query_part,
    middle_axis,
    new_ropes,
    rope_operand,
    slots_of,
    softmax_layout,
    softmax_step,
    step_shape,
    swizzled,
)
from shared_ops.sparse_mla.kernels.common import LATENT, ROPE, extra_columns, program_place
from shared_ops.sparse_mla.kernels.results import (
    LOWEST_LOGIT,
    finish_softmax,
    float16_bits,
    output_rows,
    scale_partial,
)

_SCALE_GROUP = gl.constexpr(fp8_nope.SCALE_GROUP)
_SCALES_OFFSET = gl.constexpr(fp8_nope.SCALES_OFFSET)
_ROPE_OFFSET = gl.constexpr(fp8_ds_mla.ROPE_OFFSET)
_PAIRS = gl.constexpr(fp8_nope.SCALE_GROUP // 2)  # of a quarter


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


@gluon.jit
def _new_buffers(BLOCK_H: gl.constexpr, STAGES: gl.constexpr):
    gl.static_assert(_SCALE_GROUP * QUARTERS == LATENT)
    ROWS: gl.constexpr = step_shape(gl.num_warps()).rows
    return Buffers(
        gl.allocate_shared_memory(
            gl.uint16, [STAGES, QUARTERS, ROWS, _PAIRS], swizzled(gl.uint16, _PAIRS, 3)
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
def _load_queries(
    queries, cache, token, first_head, heads, BLOCK_H: gl.constexpr, HAS_ROPE: gl.constexpr
):
    """The even and the odd values in float16, the factor for their logits, and any rope."""
    STEP: gl.constexpr = step_shape(gl.num_warps())
    head = heads_of(first_head, BLOCK_H, gl.DotOperandLayout(0, STEP.product, 4))
    latent = load_query_part(queries, token, head, heads, 0, LATENT).to(gl.float32)
    unit = power_of_two_scale(gl.max(gl.abs(latent), 2) * (1 / 128))  # 128 × 448 fits float16
    latent = (latent * (1 / unit)[:, :, None]).to(gl.float16)
    even, odd = gl.split(latent.reshape([QUARTERS, BLOCK_H, _PAIRS, 2]))
    if not cache.NATIVE_E4M3:
        unit *= 1 / KEY_GAIN
    unit = gl.convert_layout(unit, gl.SliceLayout(2, STEP.product))
    q = (gl.convert_layout(even, STEP.left), gl.convert_layout(odd, STEP.left), unit[:, :, None])
    if HAS_ROPE:
        head = heads_of(first_head, BLOCK_H, STEP.left)
        q += (load_query_part(queries, token, head, heads, LATENT, ROPE),)
    return q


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
def _start_gathering(buffers, stage, cache, columns, step, slots, HAS_ROPE: gl.constexpr):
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
def _partial_logits(q, cache, buffers, stage):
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
def _accumulate(sums, decay, weights, pairs):
    even, odd = _decode_values(pairs)
    decay = across(decay, step_shape(gl.num_warps()).product)
    return mma_v2(weights, even, sums[0] * decay), mma_v2(weights, odd, sums[1] * decay)


@gluon.jit
def _attend(cache, columns, q, buffers, scale, sums, top, totals):
    """Adds a range of one cache's columns to the softmax. Also returns whether any was valid."""
    STEP: gl.constexpr = step_shape(gl.num_warps())
    STAGES: gl.constexpr = buffers.pairs.shape[0]
    HAS_ROPE: gl.constexpr = len(q) > 3
    all_quarters: gl.constexpr = softmax_layout(top.shape[0], gl.num_warps())
    per_row: gl.constexpr = gl.SliceLayout(0, totals.type.layout)
    first_slots = ()
    for early in gl.static_range(STAGES):
        first_slots += (slots_of(columns, early),)
    for early in gl.static_range(STAGES):
        _start_gathering(buffers, early, cache, columns, early, first_slots[early], HAS_ROPE)
    steps, stage = count_steps(cache, columns), 0
    async_copy.wait_group(STAGES - 1)
    barrier()
    buffers.logits.store(_partial_logits(q, cache, buffers, 0))
    for step in range(steps):
        following = gl.where(stage == STAGES - 1, 0, stage + 1)
        async_copy.wait_group(STAGES - 2)
        barrier()
        logits = gl.sum(buffers.logits.load(all_quarters), 0)
        valid = is_valid(cache, buffers.slots.index(stage).load(per_row))
        refill = _refill_slots(buffers, stage, columns, step)
        next_logits = _partial_logits(q, cache, buffers, following)
        # An infinity becomes NaN: a logit of −inf would drop its row in silence.
        logits = (logits * 0.0 + logits) * scale
        logits = gl.where(valid[None, :], logits, -float("inf"))
        top, totals, decay, weights = softmax_step(logits, top, totals)
        scaled = weights[None, :, :] * _scales(buffers, stage, all_quarters)
        pairs = buffers.pairs.index(stage).load(STEP.right)
        buffers.weights.store(scaled.to(gl.bfloat16))
        buffers.decays.store(decay)
        barrier()
        # Shared memory comes first, or the weighted sum would wait behind the copies.
        factors = buffers.weights.load(STEP.left)
        decays = buffers.decays.load(middle_axis(STEP.product))
        buffers.logits.store(next_logits)
        _start_gathering(buffers, stage, cache, columns, step + STAGES, refill, HAS_ROPE)
        sums = _accumulate(sums, decays, factors, pairs)
        stage = following
    async_copy.wait_group(0)  # a second cache, or the output, reuses the stages
    barrier()
    return sums, top, totals, steps > 0


@gluon.jit
def _partial_factors(results, token, head, sums, factor):
    """Stores the scales of a partial result's halves, and returns `scale_partial`'s factors."""
    by_quarters: gl.constexpr = gl.SliceLayout(2, step_shape(gl.num_warps()).product)
    peaks = gl.max(gl.maximum(gl.abs(sums[0]), gl.abs(sums[1])), 2)
    half_of = gl.arange(0, QUARTERS, gl.SliceLayout(1, by_quarters))[:, None] // 2
    factors = gl.zeros(peaks.shape, gl.float32, by_quarters)
    for half in gl.static_range(2):
        peak = gl.max(gl.where(half_of == half, peaks, 0.0), 0)
        own = scale_partial(results, token, head, peak, factor, half)
        factors = gl.where(half_of == half, own[None, :], factors)
    return factors[:, :, None]


@gluon.jit
def _store_outputs(results, token, first_head, sums, factor, D_V: gl.constexpr):
    STEP: gl.constexpr = step_shape(gl.num_warps())
    BLOCK_H: gl.constexpr = factor.shape[0]
    factor = gl.convert_layout(factor, middle_axis(STEP.product))
    if gl.num_programs(1) > 1:
        head = first_head + gl.arange(0, BLOCK_H, middle_axis(STEP.product))
        factors = _partial_factors(results, token, head, sums, factor)
        even = float16_bits(sums[0] * factors, gl.bfloat16)
        odd = float16_bits(sums[1] * factors, gl.bfloat16)
    else:
        even = (sums[0] * across(factor, STEP.product)).to(gl.bfloat16)
        odd = (sums[1] * across(factor, STEP.product)).to(gl.bfloat16)
    out = gl.join(even, odd).reshape([QUARTERS, BLOCK_H, 2 * _PAIRS])
    own, dims = heads_of(first_head, BLOCK_H, STEP.latent_copy), dims_of(LATENT, STEP.latent_copy)
    mask = (own < results.heads) & (dims < D_V)
    targets = output_rows(results, token, own) + dims
    gl.store(targets, gl.convert_layout(out, STEP.latent_copy), mask)


@gluon.jit(do_not_specialize=["split_size"])
def sparse_mla_ampere_fp8(
    queries, cache, results, sm_scale, split_size, extra,
    HAS_EXTRA: gl.constexpr, HAS_ROPE: gl.constexpr, SCALED: gl.constexpr, D_V: gl.constexpr,
    BLOCK_H: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    STEP: gl.constexpr = step_shape(gl.num_warps())
    token, first_head, columns = program_place(cache, results.heads, split_size, BLOCK_H)
    q = _load_queries(queries, cache, token, first_head, results.heads, BLOCK_H, HAS_ROPE)
    buffers, scale = _new_buffers(BLOCK_H, STAGES), sm_scale * LOG2_E
    summed: gl.constexpr = gl.SliceLayout(0, softmax_layout(BLOCK_H, gl.num_warps()))
    head = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(1, summed))
    top = gl.full([BLOCK_H], LOWEST_LOGIT, gl.float32, head.type.layout)
    totals = gl.zeros([BLOCK_H, STEP.rows], gl.float32, summed)  # summed over the rows at the end
    zeros = gl.zeros([QUARTERS, BLOCK_H, _PAIRS], gl.float32, STEP.product)

    sums, top, totals, has_rows = _attend(
        cache, columns, q, buffers, scale, (zeros, zeros), top, totals
    )
    if HAS_EXTRA:
        more = extra_columns(cache, extra, token, split_size)
        sums, top, totals, has_more = _attend(extra, more, q, buffers, scale, sums, top, totals)
        has_rows |= has_more

    factor = finish_softmax(results, token, head, top, gl.sum(totals, 1), has_rows)
    _store_outputs(results, token, first_head, sums, factor, D_V)
