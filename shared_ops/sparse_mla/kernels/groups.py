"""What an attention kernel does differently where neighbours share gathers.

Given a GROUP above 1, it takes so many tokens for one with all their heads, and their union of rows
for its columns. These functions create no tile, so Gluon can call them too.
"""

import triton
import triton.language as tl


@triton.jit
def has_no_union(cache, results, token, BLOCK_H: tl.constexpr):
    """The SKIP of the launch over groups."""
    return tl.load(cache.lengths + token) < 0


@triton.jit
def is_finished(cache, results, token, BLOCK_H: tl.constexpr):
    """The SKIP of the launch after it, which takes each token that has a NaN in its `lse`."""
    lse, total = results.lse + token * results.heads, 0.0
    for head in tl.static_range(BLOCK_H):
        total += tl.load(lse + head, head < results.heads, 0.0)
    return total == total


@triton.jit
def choosers_of(cache, columns):
    """They lie before a union's slots, so that a kernel may load one step too many."""
    return columns.indices - cache.topk


@triton.jit
def load_choosers(cache, columns, first, offsets):
    """For each of these columns of a union, a bit of every token that chose it."""
    return tl.load(tl.multiple_of(choosers_of(cache, columns) + first, 16) + offsets)


@triton.jit
def token_bits(results, head, GROUP: tl.constexpr):
    return 1 << head // (results.heads // GROUP)


@triton.jit
def keep_chosen(logits, choosers, bits):
    """[heads, rows], with −inf where the head's token did not choose the row.

    A weight of 0 cannot hide a row that holds NaN or an infinity. Its logit is not finite, and
    becomes NaN here, so that the token is done again alone.
    """
    chosen = (choosers[None, :] & bits[:, None]) != 0
    return tl.where(chosen, logits, tl.abs(logits) - float("inf"))
