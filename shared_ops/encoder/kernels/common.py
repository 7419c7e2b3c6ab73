"""Device functions that the portable and the Gluon kernel share."""

import triton
import triton.language as tl

from shared_ops.runtime.offsets import are_malformed

# Options for `jit`, so that a new size or layout compiles nothing.
UNSPECIALIZED = {
    "do_not_specialize": (
        *("segments", "queries", "keys", "out_size"),
        *(f"{x}_{axis}_stride" for x in "qkv" for axis in ("batch", "row", "head")),
    ),
    "do_not_specialize_on_alignment": ("q_offsets_ptr", "k_offsets_ptr"),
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
def softmax_inverse(total, has_keys):
    """One over each row's sum of weights: 0 for a row without keys, and NaN for a lost one.

    A row's largest weight is 1, but for the rounding of its scaled logit to float32. With logits
    past about 2²⁶ that rounding alone can make every weight underflow or the sum overflow, and the
    result would be zeros that pass for an answer.
    """
    inverse = tl.where((total > 0.125) & (total < 2.0**64), 1 / total, float("nan"))
    return tl.where(has_keys, inverse, 0.0)
