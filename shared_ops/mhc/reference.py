"""mHC in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from shared_ops.mhc.call import MixCall
from shared_ops.runtime.torch_helpers import rms_norm, row_pieces


def _sinkhorn(logits: Tensor, eps: float, iterations: int) -> Tensor:
    comb = logits.softmax(-1) + eps
    for iteration in range(iterations):
        if iteration:
            comb = comb / (comb.sum(-1, keepdim=True) + eps)
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return comb


def mix(call: MixCall) -> None:
    tokens, count, hidden = call.streams.shape
    sizes = (count, count, count * count)[: len(call.scale)]
    fn, scales, bases = call.fn.float(), call.scale.float(), call.base.float().split(sizes)
    for piece in row_pieces(tokens, count * hidden):
        streams = call.streams[piece].float()
        parts = F.linear(rms_norm(streams.flatten(1), None, call.norm_eps), fn).split(sizes, -1)
        logits = [x * scale + base for x, scale, base in zip(parts, scales, bases, strict=True)]
        x = ((logits[0].sigmoid() + call.eps)[..., None] * streams).sum(1)
        if call.norm_weight is not None:
            x = rms_norm(x, call.norm_weight, call.norm_eps)
        call.out[piece] = x
        if call.post is not None and call.comb is not None:
            call.post[piece] = 2 * logits[1].sigmoid()
            square = logits[2].unflatten(1, (count, count))
            call.comb[piece] = _sinkhorn(square, call.eps, call.iterations)


def mhc_post(y: Tensor, streams: Tensor, post: Tensor, comb: Tensor, out: Tensor) -> None:
    for piece in row_pieces(len(y), streams[0].numel()):
        # Not a matmul, which a process may have allowed to run in TF32.
        result = post[piece, :, None] * y[piece, None]
        for stream, shares in zip(streams[piece].unbind(1), comb[piece].unbind(1), strict=True):
            result += shares[..., None] * stream[:, None]
        out[piece] = result
