"""What the Gluon kernels share: layouts and addresses for one warpgroup's tiles of 64 tokens."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from shared_ops.jet.kernels.common import BATCH_TENSORS, COUNTS
from shared_ops.runtime.offsets import are_malformed

TILE = gl.constexpr(64)
SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_ZERO_BLOCK = gl.constexpr(16)
_PREFETCH = gl.constexpr("prefetch.global.L2 [$1]; mov.b32 $0, 0;")

batch_kernel = gluon.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=BATCH_TENSORS)


@gluon.jit
def is_malformed(cu_seqlens, sequences, tokens):
    """As the portable one. Each warp reads all the offsets, so none waits for another."""
    lanes = gl.arange(0, 128, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    return are_malformed(cu_seqlens, sequences, tokens, lanes)


@gluon.jit
def key_columns(TILE_INDEX: gl.constexpr, BLOCK_K: gl.constexpr):
    """Where a tile's γ q, k and writesᵀ K start in a scratch row. Reads come first.

    A second tile is half as wide. This order keeps every tile within whole cache lines.
    """
    queries: gl.constexpr = TILE + 3 * TILE_INDEX * BLOCK_K
    width: gl.constexpr = BLOCK_K >> TILE_INDEX
    return queries, queries + width, queries + 2 * width


@gluon.jit
def new_tiles(dtype: gl.constexpr, COUNT: gl.constexpr, WIDTH: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout(128 if WIDTH >= 64 else 64, 16)
    return gl.allocate_shared_memory(dtype, [COUNT, TILE, WIDTH], layout)


@gluon.jit
def tile_rows(base, stride, count, WIDTH: gl.constexpr, LANES: gl.constexpr):
    """Pointers to a [tokens, WIDTH] tile at 16 bytes a thread, and which of its rows exist."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [4, 1], [1, 0])
    t = gl.arange(0, TILE, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    return base + t.to(gl.int64) * stride + column, t < count


@gluon.jit
def triangle_rows(base, stride, count):
    """As `tile_rows` for a lower triangular tile, whose blocks of zeros need not cross memory."""
    pointers, present = tile_rows(base, stride, count, TILE, 8)
    t = gl.arange(0, TILE, gl.SliceLayout(1, pointers.type.layout))[:, None]
    column = gl.arange(0, TILE, gl.SliceLayout(0, pointers.type.layout))[None, :]
    return pointers, present & (column < (t // _ZERO_BLOCK + 1) * _ZERO_BLOCK)


@gluon.jit
def operand(x, dtype: gl.constexpr, total):
    """x as the left side of a product that adds to `total`."""
    layout: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    return gl.convert_layout(x.to(dtype), layout, assert_trivial=True)


@triton.jit
def overlap(wanted, WAIT: tl.constexpr):
    """For plain Triton: let the next kernel start, and with WAIT wait for the previous one to end.

    `wanted` is a tuple of tiles of pointers, whose cache lines are fetched into L2 meanwhile.
    """
    gdc_launch_dependents()
    for i in tl.static_range(len(wanted)):
        tl.inline_asm_elementwise(_PREFETCH, "=r,l", [wanted[i]], tl.int32, False, 1)
    if WAIT:
        gdc_wait()
