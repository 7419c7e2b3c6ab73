"""The dynamic convolution on sm90, for four taps.

A program keeps the features of 128 tokens in its registers, and streams the weight through shared
memory, 32 channels at a time. The weight's rows are reordered on their way in, so that a thread's
fragment of the accumulator holds all the taps of eight neighbouring channels.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from shared_ops.jet.kernels.common import silu
from shared_ops.jet.kernels.conv import input_rows
from shared_ops.jet.kernels.hopper_common import batch_kernel, is_malformed
from shared_ops.runtime.gluon_compat import async_load
from shared_ops.runtime.gluon_helpers import fence_and_sync

_SIDE = gl.constexpr(128)  # tokens, rows of the weight, and features, in one product
_W = gl.constexpr(4)
_CHANNELS = gl.constexpr(32)
_STAGES = gl.constexpr(6)
_AHEAD = gl.constexpr(4)  # two stages may still be read
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 16]))


@gluon.constexpr_function
def _by_quarters(width):
    """A product's rows, each split into four runs among the threads that hold it."""
    run = width // 4
    registers = [[0, 1 << bit] for bit in range(run.bit_length() - 1)] + [[8, 0]]
    lanes = [[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]]
    warps = [[16, 0], [32, 0], [64, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [128, width])


@gluon.jit
def _fetch(stages, weight, step, steps, R: gl.constexpr):
    column = gl.arange(0, _SIDE, gl.SliceLayout(1, _COPY))[:, None]
    row = (column & 6) * 16 + (column >> 3) * 2 + (column & 1)
    r = gl.arange(0, _SIDE, gl.SliceLayout(0, _COPY))[None, :]
    weight += (step // (R // _SIDE) * (_SIDE * R) + step % (R // _SIDE) * _SIDE).to(gl.int64)
    async_load(stages.index(step % _STAGES), weight + (row * R + r), step < steps)
    async_copy.commit_group()


@gluon.jit
def _load_hidden(features, first, tokens, stride, R: gl.constexpr):
    token = first + gl.arange(0, _SIDE, gl.SliceLayout(1, _COPY))[:, None]
    r = gl.arange(0, _SIDE, gl.SliceLayout(0, _COPY))[None, :]
    rows, tiles = features + token.to(gl.int64) * stride + r, ()
    for start in gl.static_range(0, R, _SIDE):
        tiles += (gl.load(rows + start, token < tokens, 0.0),)
    operand: gl.constexpr = gl.DotOperandLayout(0, _PRODUCT, 2)
    return [gl.convert_layout(silu(x.to(gl.float32)).to(x.dtype), operand) for x in tiles]


@gluon.jit
def _taps(product, bias):
    """Four tiles of [tokens, channels]. No value changes threads."""
    ordered = product.reshape([_SIDE, 16, 4, 2]).permute((0, 2, 1, 3)).reshape([_SIDE, _SIDE])
    ordered = gl.convert_layout(ordered, _by_quarters(_SIDE), assert_trivial=True)
    even, odd = gl.split((ordered + bias.to(gl.float32)).reshape([_SIDE, _CHANNELS, 2, 2]))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    taps = (first, second, third, fourth)
    return [gl.convert_layout(tap, _by_quarters(_CHANNELS), assert_trivial=True) for tap in taps]


@batch_kernel
def hopper_convolve(
    x, features, weight, bias, history, out, cu_seqlens, state_slots, has_state,
    tokens, sequences, slots, x_stride, features_stride, out_stride, blocks_each,
    CHANNELS: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    """A program takes `blocks_each` blocks of channels. The weight and the bias are contiguous."""
    first_token, first_block = gl.program_id(0) * _SIDE, gl.program_id(1) * blocks_each
    blocks, depth = gl.minimum(blocks_each, CHANNELS // _CHANNELS - first_block), R // _SIDE
    weight += first_block.to(gl.int64) * (_SIDE * R)
    stages = gl.allocate_shared_memory(
        x.dtype.element_ty, [_STAGES, _SIDE, _SIDE], gl.NVMMASharedLayout(128, 16)
    )
    for early in gl.static_range(_AHEAD):
        _fetch(stages, weight, gl.to_tensor(early), blocks * depth, R)

    layout: gl.constexpr = _by_quarters(_CHANNELS)
    token = first_token + gl.arange(0, _SIDE, gl.SliceLayout(1, layout))[:, None]
    lane = gl.arange(0, _CHANNELS, gl.SliceLayout(0, layout))[None, :]
    rows, live, filler = input_rows(
        token, x + lane, history + lane, cu_seqlens, state_slots, has_state,
        tokens, sequences, slots, x_stride, is_malformed(cu_seqlens, sequences, tokens),
        CHANNELS, _W,
    )  # fmt: skip
    # Loaded last: if the features are held across the offsets' check, ptxas spills.
    hidden = _load_hidden(features, first_token, tokens, features_stride, R)
    out += token.to(gl.int64) * out_stride + lane
    for block in range(blocks):
        channel = (first_block + block) * _CHANNELS
        tap = channel * _W + gl.arange(0, _SIDE, gl.SliceLayout(0, _by_quarters(_SIDE)))
        offsets = gl.load(bias + tap)[None, :]
        inputs = [gl.load(row + channel, live) for row in rows]

        product = gl.zeros([_SIDE, _SIDE], gl.float32, _PRODUCT)
        for i in gl.static_range(R // _SIDE):
            step = block * depth + i
            async_copy.wait_group(_AHEAD - 1)
            fence_and_sync()
            tile = stages.index(step % _STAGES).permute((1, 0))
            product = warpgroup_mma(hidden[i], tile, product, use_acc=i > 0, is_async=True)
            _fetch(stages, weight, step + _AHEAD, blocks * depth, R)
            product = warpgroup_mma_wait(1 if i < R // _SIDE - 1 else 0, deps=(product,))

        taps = _taps(product, offsets)
        total = taps[0] * inputs[0].to(gl.float32)
        for w in gl.static_range(1, _W):
            total += taps[w] * inputs[w].to(gl.float32)
        result = gl.where(live, silu(total), filler).to(x.dtype.element_ty)
        gl.store(out + channel, result, token < tokens)
    async_copy.wait_group(0)
