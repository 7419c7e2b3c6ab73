"""Rope's tables, and its formulas in float64."""

import torch


def rope_tables(length, pairs, device="cpu"):
    """The two halves of one tensor, as vLLM keeps them."""
    angles = torch.arange(length)[:, None] * 1e4 ** -(torch.arange(pairs) / pairs)
    return torch.cat([angles.cos(), angles.sin()], 1).to(device).chunk(2, 1)


def exact_norm(x, weight, eps):
    x = x.double()
    x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return x if weight is None else x * weight.double()


def exact_rope(x, positions, rope, inverse=False):
    """Of `[tokens, ..., dim]`, as a product of complex numbers."""
    x = x.double().clone(memory_format=torch.contiguous_format)
    turns = torch.complex(*(table[positions].double() for table in rope))
    turns = turns.view(len(x), *[1] * (x.ndim - 2), turns.shape[1])
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    pairs[..., -turns.shape[-1] :] *= turns.conj() if inverse else turns
    return x


def assert_rounded(actual, expected, atol=2e-5):
    """Equal but for float32's arithmetic, and one rounding to the result's dtype."""
    rtol = max(2e-5, 0.51 * torch.finfo(actual.dtype).eps)
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=atol)
