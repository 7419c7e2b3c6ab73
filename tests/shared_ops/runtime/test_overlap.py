"""The overlap check against a count of every byte."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shared_ops.runtime.overlap import check_no_overlap

SIZE = 256
views = st.tuples(
    st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9)), min_size=1, max_size=3),
    st.integers(0, 9),
    st.sampled_from([torch.uint8, torch.float16, torch.float32]),
)


def view_and_bytes(memory, dimensions, offset, dtype):
    shape, strides = zip(*dimensions, strict=True)
    elements = torch.arange(SIZE).as_strided(shape, strides, offset).flatten().tolist()
    touched = [at * dtype.itemsize + byte for at in elements for byte in range(dtype.itemsize)]
    return memory.view(dtype).as_strided(shape, strides, offset), touched


@settings(max_examples=400)
@given(views, views)
def test_no_shared_byte_passes_and_interleaving_does(written, read):
    memory = torch.zeros(SIZE, dtype=torch.uint8)
    (out, out_bytes), (x, x_bytes) = (view_and_bytes(memory, *view) for view in (written, read))
    try:
        check_no_overlap({"out": out}, ("out",))
    except ValueError:
        return  # it may also refuse dimensions that interleave without touching
    assert len(set(out_bytes)) == len(out_bytes)
    if set(out_bytes) & set(x_bytes):
        with pytest.raises(ValueError, match="out is written in place, and must not overlap x"):
            check_no_overlap({"x": x, "out": out}, ("out",))
    else:
        check_no_overlap({"x": x, "out": out}, ("out",))


def test_two_pools_may_share_their_pages():
    pages = torch.empty(100_000, 96, dtype=torch.uint8)
    pools = {
        "window": pages[:, :24].view(torch.bfloat16).unflatten(1, (3, 4)).mT,
        "state": pages[:, 24:88].view(torch.float32).unflatten(1, (4, 4)),
    }
    check_no_overlap(pools, tuple(pools))
    pools["window"] = pages[:, :26].view(torch.bfloat16)
    with pytest.raises(ValueError, match="window is written in place, and must not overlap state"):
        check_no_overlap(pools, tuple(pools))
