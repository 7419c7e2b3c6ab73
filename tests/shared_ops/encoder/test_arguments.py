"""Bad arguments are refused by name."""

import pytest
import torch

from shared_ops import encoder_attention
from tests.support.attention import offsets


def rows(*shape, **options):
    return torch.zeros(shape, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a tensor"),
        ({"q": rows(8, 4, 16, dtype=torch.float64)}, TypeError, "q must be torch.float16"),
        ({"q": rows(1, 8, 4, 16)}, ValueError, r"got \[1, 8, 4, 16\] with cu_seqlens"),
        ({"cu_seqlens": None}, ValueError, r"got \[8, 4, 16\] without cu_seqlens"),
        ({"q": rows(8, 4, 257)}, ValueError, "head size must be from 1 to 256; got 257"),
        ({"k": rows(8, 2, 32)}, ValueError, "k must have shape"),
        ({"k": rows(8, 2, 16, dtype=torch.float16)}, TypeError, "k must be torch.float32"),
        ({"k": rows(8, 2, 16, device="meta")}, ValueError, "k must be on device cpu"),
        ({"v": rows(8, 4, 16)}, ValueError, "v must have shape"),
        ({"q": rows(8, 3, 16)}, ValueError, "k's 2 heads must divide q's 3"),
        ({"q": rows(9, 4, 16)}, ValueError, "pass cu_seqlens_k"),
        ({"cu_seqlens": [0, 8]}, TypeError, "cu_seqlens must be a tensor"),
        ({"cu_seqlens": rows(2)}, TypeError, "cu_seqlens must be torch.int32"),
        ({"cu_seqlens": offsets([])[:0]}, ValueError, "its leading 0"),
        ({"cu_seqlens": offsets([8], "meta")}, ValueError, "cu_seqlens must be on device cpu"),
        ({"cu_seqlens_k": offsets([4, 4])}, ValueError, r"cu_seqlens_k must have shape \[2\]"),
        ({"max_seqlen": -1}, ValueError, "max_seqlen must be at least 0"),
        ({"max_seqlen": 8.0}, TypeError, "max_seqlen must be an int"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"scale": float("nan")}, ValueError, "scale must be positive and finite"),
        ({"window": 4}, TypeError, r"window must be a pair \(left, right\)"),
        ({"window": (4, 4.0)}, TypeError, "window's right side must be an int"),
        ({"window": (-2, 4)}, ValueError, "window's left side must be at least -1"),
        ({"sinks": rows(2)}, ValueError, r"sinks must have shape \[4\]"),
        ({"sinks": rows(4, dtype=torch.bfloat16)}, TypeError, "sinks must be torch.float32"),
        ({"backend": "flash"}, ValueError, "backend must be one of"),
    ],
)
def test_refused(change, error, message):
    good = {"q": rows(8, 4, 16), "k": rows(8, 2, 16), "v": rows(8, 2, 16)}
    with pytest.raises(error, match=message):
        encoder_attention(**good | {"cu_seqlens": offsets([8])} | change)
