"""The `triton` backend of the experts: group the pairs, two products, and a sum."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shared_ops.experts import tuning
from shared_ops.experts.call import ExpertsCall, Weights
from shared_ops.experts.kernels.pairs import group_pairs, sum_pairs
from shared_ops.experts.kernels.product import KernelWeights, Layout, expert_product
from shared_ops.runtime.arithmetic import cdiv, next_power_of_2
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.launch import Launcher
from shared_ops.runtime.torch_helpers import pieces

_GROUP = Launcher(group_pairs, BLOCK=tuning.GROUPED_PAIRS)


class _Product:
    """One of an expert's two matrices, at each tile size."""

    def __init__(self, layout: Layout, experts: int, width: int, gated: bool, topk: int) -> None:
        self._launchers = {
            tile: Launcher(
                expert_product,
                LAYOUT=layout,
                EXPERTS=experts,
                WIDTH=width,
                GATED=gated,
                PAIRS_PER_ROW=topk if gated else 1,
                BLOCK_E=next_power_of_2(experts),
                BLOCK_P=tile.pairs,
                BLOCK_N=tile.rows,
                BLOCK_K=tile.depth,
            )
            for tile in (tuning.FEW_PAIRS, tuning.MANY_PAIRS)
        }
        self._warm: set[tuple[Any, ...]] = set()

    def run(
        self, x: Tensor, weights: KernelWeights, order: Tensor, counts: Tensor, out: Tensor,
        limit: float,
    ) -> None:  # fmt: skip
        arguments = x, weights, order, counts, out, x.stride(0), limit
        kind = x.device, x.dtype, x.stride(0), *(getattr(w, "dtype", w) for w in weights)
        if kind not in self._warm:
            for launch in self._launchers.values():
                launch((0,), *arguments)  # only compiles
            self._warm.add(kind)
        pairs, experts = len(order), len(counts)
        tile = tuning.tile(pairs, experts)
        most_tiles = min(pairs, pairs // tile.pairs + experts)
        self._launchers[tile]((cdiv(out.shape[1], tile.rows), most_tiles), *arguments)


_product = cache(_Product)


@cache
def _summer(experts: int, topk: int, hidden: int) -> Launcher:
    shapes = {"EXPERTS": experts, "TOPK": topk, "HIDDEN": hidden}
    return Launcher(sum_pairs, **shapes, BLOCK=tuning.SUMMED_COLUMNS)


def _layout(weights: Weights) -> Layout:
    converts_e4m3 = gpu_of(weights.values.device).converts_e4m3
    return Layout(weights.columns, weights.format == "mxfp4", *weights.block, converts_e4m3)


def _kernel_weights(weights: Weights) -> KernelWeights:
    values, scales, _ = weights
    strides = values.stride(0), values.stride(1)
    if scales is None:
        return KernelWeights(values, *strides)
    scales = scales if scales.dtype == torch.float32 else scales.view(torch.uint8)
    return KernelWeights(values.view(torch.uint8), *strides, scales, *scales.stride())


def routed_experts(call: ExpertsCall) -> None:
    x, ids, shares = (
        dense_rows(call.x),
        call.expert_ids.contiguous(),
        call.expert_weights.contiguous(),
    )
    (tokens, hidden), topk = x.shape, ids.shape[1]
    experts, inner = len(call.down.values), call.down.columns
    first = _product(_layout(call.gate_up), experts, inner, True, topk)
    second = _product(_layout(call.down), experts, hidden, False, topk)
    gate_up, down = _kernel_weights(call.gate_up), _kernel_weights(call.down)
    limit = math.inf if call.limit is None else call.limit

    step = min(tokens, tuning.tokens_at_a_time(topk, hidden, inner))
    counts, places = (x.new_empty(size, dtype=torch.int32) for size in (experts, step * topk))
    activations, answers = x.new_empty(step * topk, inner), x.new_empty(step * topk, hidden)
    for piece in pieces(slice(0, tokens), step):
        size = piece.stop - piece.start
        order = places[: size * topk]
        _GROUP((experts,), ids[piece], order, counts, len(order))
        first.run(x[piece], gate_up, order, counts, activations, limit)
        second.run(activations, down, order, counts, answers, limit)
        grid = size, cdiv(hidden, tuning.SUMMED_COLUMNS)
        _summer(experts, topk, hidden)(grid, answers, ids[piece], shares[piece], call.out[piece])
