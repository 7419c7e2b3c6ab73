"""Checking cumulative offsets inside a kernel, where refusing them on the host would take a sync.

Importing this module imports Triton. Gluon kernels call it too.
"""

import triton
import triton.language as tl


@triton.jit
def _wrong(offsets, segments, tokens, segment):
    start = tl.load(offsets + segment, mask=segment <= segments, other=0)
    end = tl.load(offsets + segment + 1, mask=segment < segments, other=tokens)
    return ((end < start) | (end > tokens) | ((segment == 0) & (start != 0))).to(tl.int32)


@triton.jit
def are_malformed(offsets, segments, tokens, lanes):
    """Whether the `segments + 1` offsets do not start at 0, ever decrease, or end past `tokens`.

    `lanes` is an `arange`: it sets how many are read at a time and, in Gluon, their layout.
    """
    wrong = _wrong(offsets, segments, tokens, lanes)  # outside the loop, to overlap other loads
    for first in range(lanes.shape[0], segments, lanes.shape[0]):
        wrong += _wrong(offsets, segments, tokens, first + lanes)
    return tl.sum(wrong, 0) > 0
