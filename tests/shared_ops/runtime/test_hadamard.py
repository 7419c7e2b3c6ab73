"""The Hadamard rotation, against the butterfly that the engines' kernels compute."""

import pytest
import torch

from shared_ops.runtime.hadamard import hadamard_rotate
from testbed.cases.sparse_mla_reference import butterfly


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_it_is_the_fast_transform_rounded_once(dtype, error):
    x = torch.randn(5, 3, 256, generator=torch.Generator().manual_seed(0)).to(dtype)[..., :128]
    rotated = hadamard_rotate(x)
    assert rotated.dtype == dtype
    torch.testing.assert_close(rotated.double(), butterfly(x.double()), rtol=error, atol=2e-6)


def test_another_width_is_refused():
    with pytest.raises(ValueError, match="power of two; got 96"):
        hadamard_rotate(torch.zeros(2, 96))
