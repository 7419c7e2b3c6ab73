"""Experts in each weight format, and their result in float64."""

import torch
import torch.nn.functional as F

from shared_ops import routed_experts
from tests.support.tensors import Guarded, relative_error

FORMATS = ["plain", "fp8_block", "mxfp4"]


def quantized(shape, weight_format, dtype, block, scale_dtype=None):
    """Random values and scales, and what they stand for in float64."""
    experts, rows, columns = shape
    if weight_format == "plain":
        values = (torch.randn(shape) * columns**-0.5).to(dtype)
        return values, None, values.double()
    if weight_format == "mxfp4":
        block, codes = (1, 32), torch.randint(16, shape)
        exponent, mantissa = (codes >> 1) & 3, (codes & 1) / 2
        sizes = torch.where(exponent > 0, (1 + mantissa) * 2.0 ** (exponent - 1), mantissa)
        exact = torch.where(codes >= 8, -sizes, sizes).double()
        values = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    else:
        values = (3 * torch.randn(shape)).to(torch.float8_e4m3fn)
        exact = values.double()
    exponents = torch.randint(-7, -4, (experts, rows // block[0], columns // block[1]))
    if scale_dtype == torch.float32:
        scales = factors = 2.0**exponents * (1 + torch.rand(exponents.shape))
    else:
        scales, factors = (exponents + 127).to(torch.uint8), 2.0**exponents
    factors = factors.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
    return values, scales, exact * factors


class Experts:
    """The stored tensors stand between poisoned bytes, so that a stray read shows."""

    def __init__(
        self, device, weight_format, experts=3, hidden=128, inner=64, dtype=torch.bfloat16,
        block=(32, 32), scale_dtype=None,
    ):  # fmt: skip
        self.device, self.dtype, self.exact = device, dtype, []
        self.weights = {"weight_format": weight_format}
        for name, shape in (("gate_up", (2 * inner, hidden)), ("down", (hidden, inner))):
            *stored, exact = quantized((experts, *shape), weight_format, dtype, block, scale_dtype)
            for key, tensor in zip((name, f"{name}_scales"), stored, strict=True):
                if tensor is not None:
                    self.weights[key] = Guarded.holding(tensor.to(device), gap=16).tensor
            self.exact.append(exact)

    def arguments(self, tokens, topk=2, limit=1.0):
        experts, _, hidden = self.exact[0].shape
        return self.weights | {
            "x": torch.randn(tokens, hidden, device=self.device).to(self.dtype),
            "expert_ids": torch.randint(-1, experts, (tokens, topk), device=self.device).int(),
            "expert_weights": torch.rand(tokens, topk, device=self.device),
            "limit": limit,
        }

    def expected(self, call):
        x, ids, weights = (call[name].cpu() for name in ("x", "expert_ids", "expert_weights"))
        out = torch.zeros(x.shape, dtype=torch.float64)
        for expert, (gate_up, down) in enumerate(zip(*self.exact, strict=True)):
            gate, up = (x.double() @ gate_up.T).chunk(2, 1)
            if limit := call["limit"]:
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            share = torch.where(ids == expert, weights, 0).sum(1, keepdim=True)
            out += share * ((F.silu(gate) * up) @ down.T)
        return out

    def check(self, call, backend):
        out, expected = routed_experts(**call, backend=backend).cpu(), self.expected(call)
        limit = max(1e-5, 2 * torch.finfo(self.dtype).eps)
        assert max(map(relative_error, out, expected)) < limit
        return out
