"""Device functions that the Jet kernels share."""

import triton
import triton.language as tl

from shared_ops.runtime.offsets import are_malformed
from shared_ops.runtime.triton_helpers import LOG2_E, inverse_root

# Counts that change from batch to batch, and index tensors that engines slice at any offset.
COUNTS = ("tokens", "sequences", "slots", "num_decodes", "blocks_each")
BATCH_TENSORS = ("cu_seqlens", "state_slots", "has_state")


def batch_kernel(function):
    """`triton.jit` for a kernel that must not compile again when the batch changes."""
    return triton.jit(
        function, do_not_specialize=COUNTS, do_not_specialize_on_alignment=BATCH_TENSORS
    )


@triton.jit
def silu(x):
    # Half the instructions of x · tl.sigmoid(x), whose exp and division each guard their range.
    root = tl.rsqrt(1 + tl.exp2(-x * LOG2_E))
    return x * root * root


@triton.jit
def gates(decay, beta, a_log, dt_bias):
    """A head's log decay and write strength, from its two projections."""
    x = decay + tl.load(dt_bias).to(tl.float32)
    small = tl.exp(-tl.abs(x))
    # log(1 + small) alone would lose the slow decays, which matter most over a long context.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    softplus = tl.where(x > 0, x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
    return -tl.exp(tl.load(a_log).to(tl.float32)) * softplus, tl.sigmoid(beta)


@triton.jit
def inverse_length(sum_of_squares):
    return inverse_root(sum_of_squares, 1e-6)


@triton.jit
def gated_norm(x, mean_square, gate, weight, eps):
    """Zeros stay zeros whatever their gate holds: the gate of a padding token may be NaN."""
    normed = x * inverse_root(mean_square, eps) * weight.to(tl.float32)
    return tl.where(x == 0, 0.0, normed * silu(gate.to(tl.float32)))


@triton.jit
def load_sequence(cu_seqlens, state_slots, has_state, sequence, sequences, tokens):
    """The start, end, slot and has_state of a sequence, or of a tile of them.

    Sequence number `sequences` is the padding that follows the last one. Bounds are clamped, so
    that a wrong `cu_seqlens` cannot lead outside the tensors.
    """
    real = sequence < sequences
    start = tl.load(cu_seqlens + tl.minimum(sequence, sequences))
    end = tl.load(cu_seqlens + sequence + 1, mask=real, other=tokens)
    slot = tl.load(state_slots + sequence, mask=real, other=-1)
    resumes = tl.load(has_state + sequence, mask=real, other=0) != 0
    start = tl.minimum(tl.maximum(start, 0), tokens).to(tl.int32)
    end = tl.minimum(tl.maximum(end, 0), tokens).to(tl.int32)
    return start, end, slot.to(tl.int64), resumes


@triton.jit
def is_malformed(cu_seqlens, sequences, tokens):
    """Each kernel that writes results or state asks: such a batch gives NaN and keeps its state."""
    malformed = are_malformed(cu_seqlens, sequences, tokens, tl.arange(0, 256))
    # A sum within each warp shows ptxas that all threads agree. Without it, `delta_step` spills.
    return tl.sum(tl.where(malformed, tl.arange(0, 32), 0)) > 0


@triton.jit
def unserved_value(slot, malformed):
    """Zero for padding. A bad slot or batch cannot be refused without a host sync, so gives NaN."""
    return tl.where((slot < 0) & (malformed == 0), 0.0, float("nan"))
