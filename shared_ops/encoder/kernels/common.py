"""Device functions that the portable and the Gluon kernel share."""

import triton
import triton.language as tl

from shared_ops.runtime.offsets import are_malformed
from shared_ops.runtime.triton_helpers import LOG2_E

# The peak of a row whose window has not begun: from −inf, its decay would be NaN.
LOWEST_PEAK = tl.constexpr(-1e30)

# Options for `jit`, so that a new size or layout compiles nothing.
UNSPECIALIZED = {
    "do_not_specialize": (
        *("segments", "queries", "keys", "out_size", "left", "right"),
        *(f"{x}_{axis}_stride" for x in "qkv" for axis in ("batch", "row", "head")),
    ),
    "do_not_specialize_on_alignment": ("q_offsets_ptr", "k_offsets_ptr", "sinks_ptr"),
}


@triton.jit
def clamped_offset(offsets_ptr, index, tokens):
    """Offsets on the GPU are not checked on the host. This keeps bad ones inside the tensors."""
    return tl.minimum(tl.maximum(tl.load(offsets_ptr + index), 0), tokens).to(tl.int32)


@triton.jit
def either_malformed(q_offsets_ptr, k_offsets_ptr, segments, queries, keys, lanes):
    malformed = are_malformed(q_offsets_ptr, segments, queries, lanes)
    return malformed | are_malformed(k_offsets_ptr, segments, keys, lanes)


@triton.jit
def fill_with_nan(out_ptr, out_size, lanes):
    """All programs together, each taking as many elements at a time as the arange `lanes` has."""
    first = tl.program_id(0).to(tl.int64) * lanes.shape[0]
    while first < out_size:
        nan = (lanes.to(tl.float32) * float("nan")).to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + first + lanes, nan, mask=first + lanes < out_size)
        first += tl.num_programs(0) * lanes.shape[0]


@triton.jit
def window_keys(queries, keys, left, right, BLOCK_Q: tl.constexpr):
    """The first of a segment's `keys` that a tile of queries sees, how many, and the tile's origin.

    `queries` counts from the tile's first to the segment's end. Of the keys that the tile sees, its
    row r sees those from `origin + r` to `origin + r + span`, where `span` is `left + right`.
    """
    position = keys - queries
    first = tl.maximum(position - left, 0)
    end = tl.minimum(position + BLOCK_Q + right, keys)
    return first, tl.maximum(end - first, 0), position - left - first


@triton.jit
def within_window(logits, row, column, origin, span):
    """The logits, with −inf outside each row's window. One unsigned comparison tests both sides."""
    distance = (column - (row + origin)).to(tl.uint32)
    return tl.where(distance <= span.to(tl.uint32), logits, -float("inf"))


@triton.jit
def softmax_inverse(total, peak, has_keys, sink_ptr):
    """One over each row's weights and sink: 0 for a row without keys, and NaN for a lost one.

    A row's largest weight is 1, but for the rounding of its scaled logit to float32. With logits
    past about 2²⁶ that rounding alone can make every weight underflow or the sum overflow, and the
    result would be zeros that pass for an answer.
    """
    trusted = (total > 0.125) & (total < 2.0**64)
    if sink_ptr is not None:
        total += tl.exp2(tl.load(sink_ptr) * LOG2_E - peak)
    return tl.where(has_keys, tl.where(trusted, 1 / total, float("nan")), 0.0)
