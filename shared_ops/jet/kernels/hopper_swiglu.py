"""The MLP's gate and up projections with their activation, on sm90.

A persistent kernel: each block loops over output tiles of 128 tokens by 128 columns. One producer
warp streams operands through the pipeline with TMA. Two consumer warpgroups multiply 64 tokens each
by 128 gate rows and 128 up rows at once, so both halves of a result meet in one thread's registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from shared_ops.runtime.gluon_compat import tma_load, tma_store
from shared_ops.runtime.gluon_helpers import FLAT_LAYOUT, before_specializing, fence_and_sync
from shared_ops.runtime.pipeline import acquire, new_pipeline, release, stage_of, wait_full
from shared_ops.runtime.triton_helpers import LOG2_E

TOKENS, COLUMNS, DEPTH = gl.constexpr(64), gl.constexpr(128), gl.constexpr(64)
CONSUMERS = gl.constexpr(2)
TILE_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
_STAGES = gl.constexpr(4)
_BAND = gl.constexpr(16)  # tiles of tokens that pass over the weight together, in the L2 cache
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
# 1 / (1 + 2ˣ), without the range checks of a division.
_LOGISTIC = gl.constexpr("""{
.reg .f32 power;
ex2.approx.ftz.f32 power, $1;
add.f32 power, power, 0f3F800000;
rcp.approx.ftz.f32 $0, power;
}""")


class Ring(NamedTuple):
    inputs: Any  # [stages × consumers] of [TOKENS, DEPTH]
    weights: Any  # [stages] of [2 × COLUMNS, DEPTH]: gate rows, then up rows
    pipeline: Any


@gluon.jit
def _place(tile, token_tiles, INNER: gl.constexpr):
    """A tile's first token and first column."""
    per_band = _BAND * gl.cdiv(INNER, COLUMNS)
    first, within = tile // per_band * _BAND, tile % per_band
    height = gl.minimum(token_tiles - first, _BAND)
    return (first + within % height) * CONSUMERS * TOKENS, within // height * COLUMNS


@gluon.jit
def _produce(x, weight, ring, token_tiles, INNER: gl.constexpr, HIDDEN: gl.constexpr):
    step = gl.to_tensor(0)
    for tile in range(gl.program_id(0), token_tiles * gl.cdiv(INNER, COLUMNS), gl.num_programs(0)):
        token, column = _place(tile, token_tiles, INNER)
        for depth in range(0, HIDDEN, DEPTH):
            stage = acquire(ring.pipeline, step)
            filled = ring.pipeline.full.index(stage)
            mbarrier.expect(filled, (CONSUMERS * TOKENS + 2 * COLUMNS) * DEPTH * 2)
            for i in gl.static_range(CONSUMERS):
                inputs = ring.inputs.index(stage * CONSUMERS + i)
                tma_load(x, [token + i * TOKENS, depth], filled, inputs)
            for i in gl.static_range(2):
                rows = ring.weights.index(stage).slice(i * COLUMNS, COLUMNS)
                tma_load(weight, [i * INNER + column, depth], filled, rows)
            step += 1


@gluon.jit
def _start_product(ring, step, sums, INDEX: gl.constexpr, ADD: gl.constexpr):
    stage = wait_full(ring.pipeline, step)
    inputs = ring.inputs.index(stage * CONSUMERS + INDEX)
    weights = ring.weights.index(stage).permute((1, 0))
    return warpgroup_mma(inputs, weights, sums, use_acc=ADD, is_async=True)


@gluon.jit
def _consume(
    out, ring, staging, token_tiles, INDEX: gl.constexpr, INNER: gl.constexpr, HIDDEN: gl.constexpr
):
    step = gl.to_tensor(0)
    for tile in range(gl.program_id(0), token_tiles * gl.cdiv(INNER, COLUMNS), gl.num_programs(0)):
        zeros = gl.zeros([TOKENS, 2 * COLUMNS], gl.float32, _SUMS)
        pending = _start_product(ring, step, zeros, INDEX, False)
        for _ in range(DEPTH, HIDDEN, DEPTH):
            pending = _start_product(ring, step + 1, pending, INDEX, True)
            # A wait must name something, and naming the sums would wait for both products.
            warpgroup_mma_wait(1, deps=[gl.zeros([256], gl.int32, FLAT_LAYOUT)])
            release(ring.pipeline, stage_of(ring.pipeline, step))
            step += 1
        token, column = _place(tile, token_tiles, INNER)
        tma.store_wait(0)
        sums = warpgroup_mma_wait(0, deps=[pending])
        release(ring.pipeline, stage_of(ring.pipeline, step))
        step += 1

        gate, up = sums.reshape([TOKENS, 2, COLUMNS]).permute(0, 2, 1).split()
        sigmoid = gl.inline_asm_elementwise(
            _LOGISTIC, "=f,f", [gate * -LOG2_E], gl.float32, True, 1
        )
        staging.store((gate * sigmoid * up).to(staging.dtype))
        fence_and_sync()
        tma_store(out, [token + INDEX * TOKENS, column], staging)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["token_tiles"])
def hopper_swiglu(x, weight, out, token_tiles, INNER: gl.constexpr, HIDDEN: gl.constexpr):
    """The tensors come as descriptors: what lies outside them reads as zero and is not written."""
    ring = Ring(
        gl.allocate_shared_memory(x.dtype, [_STAGES * CONSUMERS, TOKENS, DEPTH], x.layout),
        gl.allocate_shared_memory(x.dtype, [_STAGES, 2 * COLUMNS, DEPTH], weight.layout),
        new_pipeline(_STAGES, 1, CONSUMERS),
    )
    staging = gl.allocate_shared_memory(x.dtype, [CONSUMERS, TOKENS, COLUMNS], out.layout)
    first, second = staging.index(0), staging.index(1)
    fence_async_shared()
    before_specializing()
    gl.warp_specialize(
        [
            (_consume, (out, ring, first, token_tiles, 0, INNER, HIDDEN)),
            (_consume, (out, ring, second, token_tiles, 1, INNER, HIDDEN)),
            (_produce, (x, weight, ring, token_tiles, INNER, HIDDEN)),
        ],
        [4, 1],
        [232, 24],
    )
