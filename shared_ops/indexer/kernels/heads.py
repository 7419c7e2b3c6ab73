"""The weighted sum over heads, in an order that no compiler or layout changes."""

import triton
import triton.language as tl


@triton.jit
def halves(x):
    """The left and right columns."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _even_and_odd(x):
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def fold_terms(logits, weights, WIDTH: tl.constexpr, sums=None):
    """Σ weight · relu(logit), with column c added into column c // 2 % WIDTH.

    For a WIDTH of four for each warp along the columns, a thread holds all that it adds. Each term
    takes one multiply-add, where `tl.sum` would build a tree of half as many instructions again.
    """
    if logits.shape[1] > 2 * WIDTH:
        left, right = halves(logits)
        left_weights, right_weights = halves(weights)
        folded = fold_terms(left, left_weights, WIDTH, sums)
        folded = fold_terms(right, right_weights, WIDTH, folded)
    else:
        even, odd = _even_and_odd(tl.maximum(logits, 0.0, tl.PropagateNan.ALL))
        even_weights, odd_weights = _even_and_odd(weights)
        folded = even * even_weights if sums is None else tl.fma(even, even_weights, sums)
        folded = tl.fma(odd, odd_weights, folded)
    return folded
