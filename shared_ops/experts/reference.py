"""The experts in plain PyTorch. One expert's weights are dequantised at a time."""

import torch
from torch import Tensor

from shared_ops.dense.experts import mix_experts
from shared_ops.experts.call import ExpertsCall, Weights

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dequantized(weights: Weights) -> Tensor:
    if weights.scales is None:
        return weights.values
    codes, scales = weights.values.view(torch.uint8), weights.scales
    if weights.format == "mxfp4":
        sizes = torch.tensor(_E2M1, dtype=torch.float32, device=codes.device)
        signed = torch.cat([sizes, -sizes])
        pairs = torch.cartesian_prod(signed, signed).flip(1)  # by byte: its low value, its high one
        values = pairs[codes.int()].flatten(-2)
    else:
        values = codes.view(torch.float8_e4m3fn).float()
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    rows, columns = weights.block
    blocks = values.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    return blocks.mul_(scales.float()[..., None, :, None]).flatten(-2).flatten(-3, -2)


def routed_experts(call: ExpertsCall) -> None:
    def matrix(weights: Weights, expert: int) -> Tensor:
        scales = None if weights.scales is None else weights.scales[expert]
        return dequantized(Weights(weights.values[expert], scales, weights.format)).to(call.x.dtype)

    def matrices(expert: int) -> tuple[Tensor, Tensor]:
        return matrix(call.gate_up, expert), matrix(call.down, expert)

    unknown = call.expert_ids >= len(call.down.values)
    ids = call.expert_ids.masked_fill(unknown, -1)
    out = mix_experts(call.x, matrices, ids, call.expert_weights, call.limit)
    call.out.copy_(out.masked_fill_(unknown.any(1, keepdim=True), torch.nan))
