"""The kernels' check of cumulative offsets, across the steps in which it reads them."""

import pytest
import torch
import triton
import triton.language as tl

from shared_ops.runtime.offsets import are_malformed


@triton.jit(do_not_specialize=["segments", "tokens"])
def _check(result, offsets, segments, tokens):
    tl.store(result, are_malformed(offsets, segments, tokens, tl.arange(0, 4)).to(tl.int32))


@pytest.mark.parametrize("segments", [0, 1, 4, 5, 8, 9])
def test_any_one_wrong_entry_is_noticed(segments, device):
    def malformed(values):
        result = torch.full((1,), -1, dtype=torch.int32, device=device)
        _check[(1,)](result, torch.tensor([*values, -7], device=device), segments, 20)
        return result.item()

    good = [2 * i for i in range(segments + 1)]
    assert malformed(good) == malformed([0] * (segments + 1)) == 0
    for i in range(segments + 1):
        for wrong in (good[i] - 3, 21):
            assert malformed([*good[:i], wrong, *good[i + 1 :]]) == 1, (i, wrong)
