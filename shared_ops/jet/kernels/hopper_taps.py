"""`generate_taps` on sm90. A program keeps 128 rows of the weight in registers, for all tokens.

That leaves shared memory almost unused, which matters: `fused_step` starts while this kernel runs
(programmatic dependent launch) and inherits its division between shared memory and L1, and it needs
L1 for the state that it has in flight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_wait,
)

from shared_ops.jet.kernels.common import silu
from shared_ops.jet.kernels.hopper_common import batch_kernel, operand
from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.gluon_helpers import fence_and_sync, let_next_kernel_start

_DEPTH = gl.constexpr(128)
_WEIGHT = gl.constexpr(gl.BlockedLayout([1, 1, 8], [1, 8, 4], [8, 1, 1], [2, 1, 0]))
_FEATURES = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 2], [1, 0]))
_TAPS = gl.constexpr(gl.BlockedLayout([8, 1], [16, 2], [1, 8], [0, 1]))


@gluon.jit
def _interleave(x):
    """Reorder the summed dimension so that 16-byte loads land where a product wants them."""
    rows: gl.constexpr = x.numel // _DEPTH
    return x.reshape([rows, _DEPTH // 32, 4, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([rows, _DEPTH])


@gluon.jit
def _load_features(features, first, tokens, stride, R: gl.constexpr, BLOCK_T: gl.constexpr):
    token = first + gl.arange(0, BLOCK_T, gl.SliceLayout(1, _FEATURES))[:, None]
    tiles = ()
    for start in gl.static_range(0, R, _DEPTH):
        r = start + gl.arange(0, _DEPTH, gl.SliceLayout(0, _FEATURES))[None, :]
        tiles += (
            gl.load(features + token.to(gl.int64) * stride + r, (token < tokens) & (r < R), 0.0),
        )
    return tiles


@gluon.jit
def _activate(x):
    if x.dtype == gl.bfloat16:  # one special function instead of two, and finer than bfloat16
        half = x.to(gl.float32) * 0.5
        tanh = gl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [half], gl.float32, True, 1
        )
        activated = half + half * tanh
    else:
        activated = silu(x.to(gl.float32))
    return activated.to(x.dtype)


@batch_kernel
def hopper_generate_taps(
    projected, weight, bias, taps, tokens, stride, weight_stride,
    FEATURES_COLUMN: gl.constexpr, CHANNELS: gl.constexpr, R: gl.constexpr, W: gl.constexpr,
    BLOCK_T: gl.constexpr, BLOCK_N: gl.constexpr,
):  # fmt: skip
    let_next_kernel_start()
    dtype: gl.constexpr = taps.dtype.element_ty
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, BLOCK_T, 16])
    zeros = gl.zeros([BLOCK_N, BLOCK_T], gl.float32, layout)
    features = projected + FEATURES_COLUMN
    upcoming = _load_features(features, 0, tokens, stride, R, BLOCK_T)

    # A program's columns belong to one tap: the channels are a multiple of BLOCK_N.
    tap, first_channel = gl.program_id(0) % W, gl.program_id(0) // W * BLOCK_N
    by_warp: gl.constexpr = gl.SliceLayout(2, _WEIGHT)
    warp = gl.arange(0, 8, gl.SliceLayout(1, by_warp))[:, None]
    channel = first_channel + warp * 16 + gl.arange(0, 16, gl.SliceLayout(0, by_warp))[None, :]
    rows = weight + (channel * W + tap).to(gl.int64)[:, :, None] * weight_stride
    generator = ()
    for start in gl.static_range(0, R, _DEPTH):
        r = start + gl.arange(0, _DEPTH, gl.SliceLayout(0, gl.SliceLayout(1, _WEIGHT)))
        r = r[None, :][:, None, :]
        tile = gl.load(rows + r, r < R, 0.0)
        generator += (operand(_interleave(tile), dtype, zeros),)
    biased = first_channel + gl.arange(0, BLOCK_N, gl.SliceLayout(1, layout))[:, None]
    offset = gl.load(bias + biased * W + tap).to(gl.float32)

    count: gl.constexpr = len(generator)
    staged = gl.allocate_shared_memory(
        dtype, [count, BLOCK_T, _DEPTH], gl.NVMMASharedLayout(128, 16)
    )
    column = gl.arange(0, BLOCK_N, gl.SliceLayout(1, _TAPS))[:, None]
    taps += tap * CHANNELS + first_channel + column
    for first in range(0, tokens, BLOCK_T):
        for i in gl.static_range(count):
            staged.index(i).store(_interleave(_activate(upcoming[i])))
        fence_and_sync()
        upcoming = _load_features(features, first + BLOCK_T, tokens, stride, R, BLOCK_T)
        total = zeros
        for i in gl.static_range(count):
            hidden = staged.index(i).permute((1, 0))
            total = warpgroup_mma(generator[i], hidden, total, use_acc=i > 0, is_async=True)
        result = (warpgroup_mma_wait(0, deps=(total,)) + offset).to(dtype)
        token = first + gl.arange(0, BLOCK_T, gl.SliceLayout(0, _TAPS))[None, :]
        target = taps + token.to(gl.int64) * (CHANNELS * W)
        gl.store(target, gl.convert_layout(result, _TAPS), token < tokens)
        barrier()  # both warpgroups have finished with `staged`
