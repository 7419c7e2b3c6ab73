"""Rope in plain PyTorch."""

import torch
from torch import Tensor

from shared_ops.rope.call import NormRope, RopeCall
from shared_ops.runtime.torch_helpers import rms_norm, row_pieces


def norm_and_rope(x: Tensor, positions: Tensor, steps: NormRope, inverse: bool = False) -> Tensor:
    """Of `[tokens, heads, dim]`, in float32. NaN for a position past the tables."""
    x = x.float() if steps.eps is None else rms_norm(x, steps.weight, steps.eps)
    if steps.cos is None or steps.sin is None:
        return x
    length, pairs = steps.cos.shape
    rows = positions.clamp(0, length - 1)
    cos, sin = steps.cos[rows, None].float(), steps.sin[rows, None].float()
    sin = -sin if inverse else sin
    even, odd = x[..., -2 * pairs :].unflatten(-1, (pairs, 2)).unbind(-1)
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
    result = torch.cat([x[..., : -2 * pairs], turned], -1)
    return result.masked_fill((positions >= length)[:, None, None], torch.nan)


def apply_rope(call: RopeCall) -> None:
    x, positions, steps, inverse, out = call
    for piece in row_pieces(len(x), x[0].numel()):
        result = norm_and_rope(x[piece], positions[piece], steps, inverse)
        out[piece] = result.masked_fill((positions[piece] < 0)[:, None, None], 0)
