"""Random attention problems, and their comparison with float64."""

import torch

from tests.support.attention import exact_attention, offsets
from tests.support.tensors import relative_error

# In relative norm: a few roundings of the format that the weights and the result pass through.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}


def random_qkv(tokens, heads, d, device="cpu", dtype=torch.float16, *, kv_heads=None, keys=None):
    kv_shape = (tokens if keys is None else keys, kv_heads or heads, d)
    shapes = (tokens, heads, d), kv_shape, kv_shape
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def assert_attends(
    out, q, k, v, lengths, key_lengths=None, scale=None, computed_in=None, **softmax
):
    """`softmax` may hold a window and sinks."""
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert out.is_contiguous()
    out, q, k, v = (x.flatten(0, -3) for x in (out, q, k, v))
    expected = exact_attention(q, k, v, lengths, key_lengths, scale, **softmax)
    tolerance = max(TOLERANCE[q.dtype], TOLERANCE[computed_in or q.dtype])
    assert relative_error(out, expected) < tolerance
    torch.testing.assert_close(out.double(), expected, rtol=5 * tolerance, atol=5 * tolerance)
    assert not out[sum(lengths) :].any()


def check_packed(backend, qkv, lengths, key_lengths=None, scale=None, max_seqlen=None, **softmax):
    cu_seqlens_k = key_lengths and offsets(key_lengths, backend.device)
    cu_seqlens = offsets(lengths, backend.device)
    out = backend.attend(
        *qkv, cu_seqlens, cu_seqlens_k=cu_seqlens_k, scale=scale, max_seqlen=max_seqlen, **softmax
    )
    backend.check(out, *qkv, lengths, key_lengths, scale, **softmax)
    return out
