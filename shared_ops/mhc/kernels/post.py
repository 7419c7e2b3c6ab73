"""mHC after a sublayer. A program takes some columns of all of a token's streams."""

import triton
import triton.language as tl

from shared_ops.runtime.triton_helpers import round_to


@triton.jit(do_not_specialize_on_alignment=("post", "comb"))
def mhc_add(
    y, streams, post, comb, out, y_stride,
    S: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    added = tl.load(y + token * y_stride + column, column < HIDDEN).to(tl.float32)
    source, old = streams.data + token * streams.token_stride + column, ()
    for _ in tl.static_range(S):
        old += (tl.load(source, column < HIDDEN).to(tl.float32),)
        source += streams.stream_stride
    tl.debug_barrier()  # `out` may be `streams`, which another warp may still be loading
    target = out.data + token * out.token_stride + column
    for j in tl.static_range(S):
        new = tl.load(post + token * S + j) * added
        for i in tl.static_range(S):
            new += tl.load(comb + (token * S + i) * S + j) * old[i]
        tl.store(target, round_to(new, target.dtype.element_ty), column < HIDDEN)
        target += out.stream_stride
