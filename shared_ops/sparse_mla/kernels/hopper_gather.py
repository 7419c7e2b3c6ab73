"""The warp group that gathers selected rows into a ring of shared-memory stages, on sm90.

A stage holds 64 rows as four tiles of 128 latent values and one of rope, in 16 bits. fp8 values
are widened unscaled, which is exact, and their scales travel beside them.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)

from shared_ops.runtime.gluon_compat import async_load, barrier
from shared_ops.sparse_mla.kernels.common import (
    GROUP,
    GROUPS,
    LATENT,
    ROPE,
    ROPE_OFFSET,
    SCALES_OFFSET,
    is_valid,
    load_slots,
    row_offsets,
)

ROWS = gl.constexpr(64)
TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
VECTOR_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_MATRIX_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
# 16 bytes a thread. The second spreads the widened values over all the banks.
COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_WORDS_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
_ROPE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
_SCALES_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0]))
_FLAT_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_LEAST_SCALE = gl.constexpr(1e-20)  # stands in for zero in a ratio of scales
_SCAN = gl.constexpr(2048)

# Four e4m3 bytes to four bfloat16: spread the bytes with their signs, shift them into place, and
# multiply by 2¹²⁰, the difference of the exponent biases.
_WIDEN = gl.constexpr("""{
.reg .b32 low, high, bias;
prmt.b32 low, $4, 0, 0x9180;
prmt.b32 high, $4, 0, 0xB3A2;
shl.b32 low, low, 4;
shl.b32 high, high, 4;
and.b32 low, low, 0x87F087F0;
and.b32 high, high, 0x87F087F0;
mov.b32 bias, 0x7B807B80;
mul.rn.bf16x2 low, low, bias;
mul.rn.bf16x2 high, high, bias;
mov.b32 {$0, $1}, low;
mov.b32 {$2, $3}, high;
}""")
_LAUNCH_MERGE = gl.constexpr("griddepcontrol.launch_dependents; mov.b32 $0, 0;")


class Ring(NamedTuple):
    tiles: Any  # of [ROWS, GROUP]: GROUPS a stage, or two fewer in all
    ropes: Any  # [stages] of [ROWS, ROPE]
    biases: Any  # [stages] of [ROWS]: 0, or −inf for a row to skip
    scales: Any  # [stages] of [GROUPS, ROWS]
    ratios: Any  # the same: each scale over the next
    filled: Any  # [stages × 2] barriers: all but the last two tiles, then those
    released: Any  # [stages] barriers


class Selection(NamedTuple):
    """One program's slots, and the cache that they name."""

    indices: Any
    start: Any
    end: Any
    kv: Any
    slot_count: Any
    page_stride: Any
    row_stride: Any


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def new_ring(dtype: gl.constexpr, TILES: gl.constexpr, CONSUMERS: gl.constexpr):
    STAGES: gl.constexpr = (TILES + GROUPS - 1) // GROUPS
    return Ring(
        gl.allocate_shared_memory(dtype, [TILES, ROWS, GROUP], TILE_LAYOUT),
        gl.allocate_shared_memory(dtype, [STAGES, ROWS, ROPE], TILE_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], VECTOR_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [STAGES, GROUPS, ROWS], _MATRIX_LAYOUT),
        gl.allocate_shared_memory(gl.float32, [STAGES, GROUPS, ROWS], _MATRIX_LAYOUT),
        new_barriers(STAGES * 2, 128 + 1),  # each thread's copies, then the plain stores
        new_barriers(STAGES, CONSUMERS),
    )


@gluon.jit
def tile_of(ring, step, INDEX: gl.constexpr):
    return ring.tiles.index((step * GROUPS + INDEX) % ring.tiles.shape[0])


@gluon.jit
def signal(target):
    """One thread arrives for its warp group, so all must have come this far."""
    barrier()
    mbarrier.arrive(target)


@gluon.jit
def await_half(ring, step, HALF: gl.constexpr):
    stages: gl.constexpr = ring.ropes.shape[0]
    mbarrier.wait(ring.filled.index(step % stages * 2 + HALF), step // stages & 1)
    fence_async_shared()


@gluon.jit
def start_loading_queries(
    q, first_head, heads, head_stride, BLOCK_H: gl.constexpr, HAS_ROPE: gl.constexpr
):
    """Returns the latent tiles and the rope tile. `await_queries` completes them."""
    dtype: gl.constexpr = q.dtype.element_ty
    tiles = gl.allocate_shared_memory(dtype, [GROUPS, BLOCK_H, GROUP], TILE_LAYOUT)
    rope = gl.allocate_shared_memory(dtype, [BLOCK_H, ROPE], TILE_LAYOUT)
    head = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(1, COPY_LAYOUT))[:, None]
    rows = q + head.to(gl.int64) * head_stride
    for group in gl.static_range(GROUPS):
        _copy(tiles.index(group), rows + group * GROUP, head < heads)
    if HAS_ROPE:
        _copy(rope, rows + LATENT, head < heads)
    async_copy.commit_group()
    return tiles, rope


@gluon.jit
def await_queries():
    async_copy.wait_group(0)
    fence_async_shared()
    barrier()


@gluon.jit
def count_steps(selection):
    """The stages up to the last valid column. Short requests end in a long run of −1."""
    last = gl.zeros([_SCAN], gl.int32, _FLAT_LAYOUT)
    for first in range(selection.start, selection.end, _SCAN):
        columns = first + gl.arange(0, _SCAN, _FLAT_LAYOUT)
        slots = load_slots(selection.indices, columns, selection.end)
        last = gl.where(is_valid(slots, selection.slot_count), columns + 1 - selection.start, last)
    return (gl.max(last, 0) + ROWS - 1) // ROWS


@gluon.jit
def _copy(tile, rows, valid):
    """Rows that are not valid become zeros."""
    dims = gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout))
    async_load(tile, rows + dims[None, :], valid, cache_modifier=".cg")


@gluon.jit
def _publish(filled):
    async_copy.mbarrier_arrive(filled, increment_count=False)
    signal(filled)


@gluon.jit
def _slots(selection, step, layout: gl.constexpr):
    columns = selection.start + step * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return load_slots(selection.indices, columns, selection.end)


@gluon.jit
def _rows(selection, slots, PAGE_SIZE: gl.constexpr):
    offsets = row_offsets(slots, selection.page_stride, selection.row_stride, PAGE_SIZE)
    return selection.kv + offsets, is_valid(slots, selection.slot_count)


@gluon.jit
def _await_release(ring, step):
    """A step before the first counts as released."""
    stages: gl.constexpr = ring.ropes.shape[0]
    step += stages
    mbarrier.wait(ring.released.index(step % stages), (step // stages & 1) ^ 1)


@gluon.jit
def _claim_stage(ring, step, valid):
    stages: gl.constexpr = ring.ropes.shape[0]
    _await_release(ring, step - stages)
    ring.biases.index(step % stages).store(gl.where(valid, 0.0, -float("inf")))
    return step % stages


@gluon.jit
def _claim_second_half(ring, step):
    """In a ring that is half a stage short, those tiles were in use one step later."""
    if ring.tiles.shape[0] % GROUPS != 0:
        _await_release(ring, step - ring.ropes.shape[0] + 1)


@gluon.jit
def _gather_plain(ring, selection, steps, HAS_ROPE: gl.constexpr, PAGE_SIZE: gl.constexpr):
    slots = _slots(selection, 0, COPY_LAYOUT)
    for step in range(steps):
        rows, valid = _rows(selection, slots, PAGE_SIZE)
        slots = _slots(selection, step + 1, COPY_LAYOUT)
        stage = _claim_stage(ring, step, valid)
        for group in gl.static_range(GROUPS):
            if group == 2:
                _claim_second_half(ring, step)
            _copy(tile_of(ring, step, group), rows[:, None] + group * GROUP, valid[:, None])
            if HAS_ROPE and group == 1:
                _copy(ring.ropes.index(stage), rows[:, None] + LATENT, valid[:, None])
            if group % 2 == 1:
                _publish(ring.filled.index(stage * 2 + group // 2))


@gluon.jit
def _load_words(rows, valid, INDEX: gl.constexpr):
    """One group's bytes, four to a word, so that they stay packed from step to step."""
    words = INDEX * GROUP // 4 + gl.arange(0, GROUP // 4, gl.SliceLayout(0, _WORDS_LAYOUT))
    return gl.load(rows.to(gl.pointer_type(gl.int32))[:, None] + words[None, :], valid[:, None], 0)


@gluon.jit
def _load_scales(rows, valid):
    """Each group's scale and the next group's. After the last comes the rope, whose scale is 1."""
    groups = gl.arange(0, GROUPS, gl.SliceLayout(0, _SCALES_LAYOUT))[None, :]
    scales = (rows + SCALES_OFFSET).to(gl.pointer_type(gl.float32))
    scales = gl.convert_layout(scales[:, None], _SCALES_LAYOUT, assert_trivial=True)
    valid = gl.convert_layout(valid[:, None], _SCALES_LAYOUT, assert_trivial=True)
    following = gl.load(scales + groups + 1, valid & (groups + 1 < GROUPS), 1.0)
    return gl.load(scales + groups, valid, 1.0), following


@gluon.jit
def _store_scales(ring, stage, scales, following):
    ring.scales.index(stage).store(scales.permute(1, 0))
    scales = gl.where(gl.abs(scales) < _LEAST_SCALE, _LEAST_SCALE, scales)
    following = gl.where(gl.abs(following) < _LEAST_SCALE, _LEAST_SCALE, following)
    ring.ratios.index(stage).store((scales / following).permute(1, 0))


@gluon.jit
def _widen(words):
    a, b, c, d = gl.inline_asm_elementwise(
        _WIDEN,
        "=h,=h,=h,=h,r",
        [words],
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16),
        True,
        1,
    )
    return gl.join(gl.join(a, c), gl.join(b, d)).reshape([ROWS, GROUP])


@gluon.jit
def _gather_fp8(ring, selection, steps, HAS_ROPE: gl.constexpr, PAGE_SIZE: gl.constexpr):
    """The registers are a third stage: each group is reloaded as soon as it has been widened."""
    rows, valid = _rows(selection, _slots(selection, 0, _WORDS_LAYOUT), PAGE_SIZE)
    slots = _slots(selection, 1, _WORDS_LAYOUT)
    scales, following = _load_scales(rows, valid)
    words = ()
    for group in gl.static_range(GROUPS):
        words += (_load_words(rows, valid, group),)
    for step in range(steps):
        stage = _claim_stage(ring, step, valid)
        if HAS_ROPE:
            ropes = (rows + ROPE_OFFSET).to(gl.pointer_type(gl.bfloat16))
            _copy(
                ring.ropes.index(stage),
                gl.convert_layout(ropes[:, None], _ROPE_LAYOUT, assert_trivial=True),
                gl.convert_layout(valid[:, None], _ROPE_LAYOUT, assert_trivial=True),
            )
        _store_scales(ring, stage, scales, following)
        rows, valid = _rows(selection, slots, PAGE_SIZE)
        slots = _slots(selection, step + 2, _WORDS_LAYOUT)
        scales, following = _load_scales(rows, valid)
        next_words = ()
        for group in gl.static_range(GROUPS):
            if group == 2:
                _claim_second_half(ring, step)
            tile_of(ring, step, group).store(_widen(words[group]))
            next_words += (_load_words(rows, valid, group),)
            if group % 2 == 1:
                _publish(ring.filled.index(stage * 2 + group // 2))
        words = next_words


@gluon.jit
def gather(ring, selection, steps, HAS_ROPE: gl.constexpr, PAGE_SIZE: gl.constexpr):
    gl.inline_asm_elementwise(_LAUNCH_MERGE, "=r", [], gl.int32, False, 1)
    if selection.kv.dtype.element_ty == gl.uint8:
        _gather_fp8(ring, selection, steps, HAS_ROPE, PAGE_SIZE)
    else:
        _gather_plain(ring, selection, steps, HAS_ROPE, PAGE_SIZE)
