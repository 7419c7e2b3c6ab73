"""Requests that are pooled step by step, in each of the engines' layouts of the state."""

import torch

from shared_ops import PoolState, gated_pool
from tests.shared_ops.rope.problems import assert_rounded, exact_norm, exact_rope, rope_tables
from tests.support.tensors import Guarded

GLM = {"ratio": 4, "dim": 128}
V4_INDEX = {"ratio": 4, "dim": 128, "overlap": True, "finished": True}
V4_RATIO_4 = V4_INDEX | {"dim": 512}
V4_RATIO_128 = {"ratio": 128, "dim": 512, "finished": True}


class Requests:
    """`page_size` and `rows` shape the state, which starts as NaN between guard bytes."""

    def __init__(
        self, device, lengths, ratio, dim, overlap=False, finished=False,
        page_size=None, rows=None, dtype=torch.float32, state_dtype=None,
    ):  # fmt: skip
        self.ratio, self.dim, self.device = ratio, dim, device
        width = dim * (1 + overlap)
        self.inputs = [torch.randn(n, 2 * width, device=device).to(dtype) for n in lengths]
        self.bias = torch.randn(ratio, width, device=device)
        self.options = {"overlap": overlap}
        if finished:
            self.options["norm_weight"] = torch.randn(dim, device=device)
            self.options["rope"] = rope_tables(max(lengths), min(32, dim // 4), device)
        pages = -(-max(lengths) // page_size) if page_size else 1
        table = torch.randperm(len(lengths) * pages, device=device).int().view(-1, pages)
        shape = (table.numel(), rows or ratio * (1 + overlap), 2 * width)
        self.memory = Guarded(shape, state_dtype or dtype, device, gap=16)
        self.state = PoolState(*self.memory.tensor.chunk(2, -1), table, page_size)

    def arguments(self, *spans, padding=0):
        """Each span is a request, a first position and an end."""
        inputs = torch.cat([self.inputs[request][start:end] for request, start, end in spans])
        inputs = torch.cat([inputs, inputs.new_full((padding, inputs.shape[1]), torch.nan)])
        tokens = [(request, p) for request, start, end in spans for p in range(start, end)]
        tokens += [(-1, self.ratio - 1)] * padding
        requests, positions = torch.tensor(tokens, device=self.device).T.contiguous()
        values, scores = inputs.chunk(2, -1)
        return self.options | {
            "values": values,
            "scores": scores,
            "bias": self.bias,
            "state": self.state,
            "positions": positions,
            "request_ids": requests.int(),
        }

    def expected(self, request, start, end):
        values, scores = self.inputs[request].double().chunk(2, -1)
        out, ratio = values.new_zeros(len(values), self.dim), self.ratio
        for first in range(start // ratio * ratio, end - ratio + 1, ratio):
            parts = [(slice(first, first + ratio), slice(-self.dim, None))]
            if self.options["overlap"] and first:
                parts.append((slice(first - ratio, first), slice(self.dim)))
            weights = torch.cat([scores[part] + self.bias[:, part[1]] for part in parts]).softmax(0)
            entry = (weights * torch.cat([values[part] for part in parts])).sum(0, keepdim=True)
            if "rope" in self.options:
                entry = exact_norm(entry, self.options["norm_weight"], 1e-6)
                entry = exact_rope(entry, [first], self.options["rope"])
            out[first + ratio - 1] = entry[0]
        return out[start:end]

    def step(self, backend, *spans, padding=0):
        """Runs one step, checks it against float64, and returns its entries."""
        out = gated_pool(**self.arguments(*spans, padding=padding), backend=backend)
        expected = [self.expected(*span) for span in spans]
        assert_rounded(out, torch.cat([*expected, expected[0].new_zeros(padding, self.dim)]))
        self.memory.assert_intact()
        return out
