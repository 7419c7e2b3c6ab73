"""The warp group that gathers the selected rows into the ring, on sm90.

fp8 values are widened unscaled, which is exact, and their scales travel beside them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from shared_ops.runtime.gluon_compat import barrier
from shared_ops.runtime.gluon_helpers import arrive_each, let_next_kernel_start, publish, signal
from shared_ops.sparse_mla.kernels.common import (
    GROUP,
    GROUPS,
    LATENT,
    ROPE_OFFSET,
    SCALES_OFFSET,
    is_valid,
    load_slots,
    row_offsets,
)
from shared_ops.sparse_mla.kernels.hopper_ring import (
    PAIRED_TILES,
    ROWS,
    await_first_half_released,
    await_release,
    copy_rows,
    filled_barrier,
    stage_of,
    tile_of,
)

# fp8 bytes move four to a word. Reading them in another order than they were copied in, from
# rows whose halves alternate, keeps both that and the widened stores free of bank conflicts.
_STAGED_WORDS = gl.constexpr(gl.SwizzledSharedLayout(16, 1, 2, [1, 0]))
_LEAST_SCALE = gl.constexpr(1e-20)  # stands in for zero in a ratio of scales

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


@gluon.constexpr_function
def _layout(per_thread, threads_per_row, warps):
    lanes = [32 // threads_per_row, threads_per_row]
    return gl.BlockedLayout([1, per_thread], lanes, [warps, 1], [1, 0])


@gluon.jit
def gather(
    ring, selection, steps, HAS_ROPE: gl.constexpr, PAGE_SIZE: gl.constexpr, RATIOS: gl.constexpr
):
    let_next_kernel_start()
    if selection.kv.dtype.element_ty == gl.uint8:
        _gather_fp8(ring, selection, steps, HAS_ROPE, PAGE_SIZE, RATIOS)
    elif ring.tiles.shape[0] == PAIRED_TILES:
        _gather_by_halves(ring, selection, steps, HAS_ROPE, PAGE_SIZE)
    else:
        _gather_plain(ring, selection, steps, HAS_ROPE, PAGE_SIZE)


@gluon.jit
def _slots(selection, step):
    layout: gl.constexpr = gl.SliceLayout(1, _layout(8, 8, gl.num_warps()))
    columns = selection.start + step * ROWS + gl.arange(0, ROWS, layout)
    return load_slots(selection.indices, columns, selection.end)


@gluon.jit
def _rows(selection, slots, PAGE_SIZE: gl.constexpr):
    offsets = row_offsets(slots, selection.page_stride, selection.row_stride, PAGE_SIZE)
    return (selection.kv + offsets)[:, None], is_valid(slots, selection.slot_count)


@gluon.jit
def _store_biases(ring, step, valid):
    ring.biases.index(stage_of(ring, step)).store(gl.where(valid, 0.0, -float("inf")))


@gluon.jit
def _copy_tile(ring, step, rows, valid, INDEX: gl.constexpr):
    copy_rows(tile_of(ring, step, INDEX), rows + INDEX * GROUP, valid[:, None])


@gluon.jit
def _gather_plain(ring, selection, steps, HAS_ROPE: gl.constexpr, PAGE_SIZE: gl.constexpr):
    gl.static_assert(ring.tiles.shape[0] == 2 * GROUPS)
    slots = _slots(selection, 0)
    for step in range(steps):
        rows, valid = _rows(selection, slots, PAGE_SIZE)
        slots = _slots(selection, step + 1)
        await_release(ring, step - 2)
        _store_biases(ring, step, valid)
        if HAS_ROPE:
            copy_rows(ring.ropes.index(stage_of(ring, step)), rows + LATENT, valid[:, None])
        for group in gl.static_range(GROUPS):
            _copy_tile(ring, step, rows, valid, group)
            if group % 2 == 1:
                publish(filled_barrier(ring, step, group // 2))


@gluon.jit
def _gather_by_halves(ring, selection, steps, HAS_ROPE: gl.constexpr, PAGE_SIZE: gl.constexpr):
    """A step's first tile goes to the spare place, and the others to the step before's."""
    rows, valid = _rows(selection, _slots(selection, 0), PAGE_SIZE)
    for step in range(steps):
        slots = _slots(selection, step + 1)
        _copy_tile(ring, step, rows, valid, 0)
        await_first_half_released(ring, step - 1)
        _store_biases(ring, step, valid)
        _copy_tile(ring, step, rows, valid, 1)
        publish(filled_barrier(ring, step, 0))
        _copy_tile(ring, step, rows, valid, 2)
        await_release(ring, step - 1)
        _copy_tile(ring, step, rows, valid, 3)
        if HAS_ROPE:
            copy_rows(ring.ropes.index(0), rows + LATENT, valid[:, None])
        publish(filled_barrier(ring, step, 1))
        rows, valid = _rows(selection, slots, PAGE_SIZE)


@gluon.jit
def _gather_fp8(
    ring, selection, steps, HAS_ROPE: gl.constexpr, PAGE_SIZE: gl.constexpr, RATIOS: gl.constexpr
):
    """The next step's bytes arrive in shared memory while this step's are widened.

    Plain loads would pass through the L1 cache, which what is left of it cannot hold.
    """
    staged = gl.allocate_shared_memory(gl.int32, [GROUPS, ROWS, GROUP // 4], _STAGED_WORDS)
    rows, valid = _rows(selection, _slots(selection, 0), PAGE_SIZE)
    _fetch_bytes(staged, rows, valid)
    scales, following = _load_scales(rows, valid)
    slots = _slots(selection, 1)
    for step in range(steps):
        await_release(ring, step - 2)
        _store_biases(ring, step, valid)
        if HAS_ROPE:
            ropes = (rows + ROPE_OFFSET).to(gl.pointer_type(gl.bfloat16))
            copy_rows(ring.ropes.index(stage_of(ring, step)), ropes, valid[:, None])
        _store_scales(ring, stage_of(ring, step), scales, following, RATIOS)
        # Before the next fetch, or the barriers would wait for that too.
        arrive_each(filled_barrier(ring, step, 0))
        arrive_each(filled_barrier(ring, step, 1))
        async_copy.wait_group(0)
        barrier()
        words = ()
        for group in gl.static_range(GROUPS):
            words += (staged.index(group).load(_layout(4, 4, gl.num_warps())),)
        barrier()
        rows, valid = _rows(selection, slots, PAGE_SIZE)
        _fetch_bytes(staged, rows, valid)
        scales, following = _load_scales(rows, valid)
        slots = _slots(selection, step + 2)
        for group in gl.static_range(2):
            tile_of(ring, step, group).store(_widen(words[group]))
        signal(filled_barrier(ring, step, 0))
        if ring.tiles.shape[0] < 2 * GROUPS:
            await_release(ring, step - 1)
        for group in gl.static_range(2, GROUPS):
            tile_of(ring, step, group).store(_widen(words[group]))
        signal(filled_barrier(ring, step, 1))
    async_copy.wait_group(0)


@gluon.jit
def _fetch_bytes(staged, rows, valid):
    by_words: gl.constexpr = _layout(4, 8, gl.num_warps())
    words = gl.convert_layout(rows.to(gl.pointer_type(gl.int32)), by_words, assert_trivial=True)
    wanted = gl.convert_layout(valid[:, None], by_words, assert_trivial=True)
    for group in gl.static_range(GROUPS):
        copy_rows(staged.index(group), words + group * GROUP // 4, wanted)
    async_copy.commit_group()


@gluon.jit
def _load_scales(rows, valid):
    """Each group's scale, and the next group's or 1."""
    by_scales: gl.constexpr = _layout(1, 8, gl.num_warps())
    scales = (rows + SCALES_OFFSET).to(gl.pointer_type(gl.float32))
    groups = gl.arange(0, GROUPS, gl.SliceLayout(0, by_scales))[None, :]
    scales = gl.convert_layout(scales, by_scales, assert_trivial=True) + groups
    wanted = gl.convert_layout(valid[:, None], by_scales, assert_trivial=True)
    return gl.load(scales, wanted, 1.0), gl.load(scales + 1, wanted & (groups + 1 < GROUPS), 1.0)


@gluon.jit
def _store_scales(ring, stage, scales, following, RATIOS: gl.constexpr):
    ring.scales.index(stage).store(scales.permute(1, 0))
    if RATIOS:
        scales = gl.where(gl.abs(scales) < _LEAST_SCALE, _LEAST_SCALE, scales)
        following = gl.where(gl.abs(following) < _LEAST_SCALE, _LEAST_SCALE, following)
        ring.ratios.index(stage).store((scales / following).permute(1, 0))


@gluon.jit
def _widen(words):
    a, b, c, d = gl.inline_asm_elementwise(
        _WIDEN, "=h,=h,=h,=h,r", [words],
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), is_pure=True, pack=1,
    )  # fmt: skip
    return gl.join(gl.join(a, c), gl.join(b, d)).reshape([ROWS, GROUP])
