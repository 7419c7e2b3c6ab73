"""The `triton` backend of mHC."""

from functools import cache

import torch
from torch import Tensor

from shared_ops.mhc import tuning
from shared_ops.mhc.call import MixCall
from shared_ops.mhc.kernels.mix import Logits, Sizes, Streams, mhc_mix, mhc_project
from shared_ops.mhc.kernels.post import mhc_add
from shared_ops.runtime.arithmetic import cdiv, next_power_of_2
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.launch import Launcher

_NARROWEST_DOT = 16


def _streams(streams: Tensor) -> Streams:
    streams = dense_rows(streams)
    return Streams(streams, streams.stride(0), streams.stride(1))


@cache
def _mix_plan(count: int, hidden: int, logits: int) -> tuple[Sizes, Launcher, Launcher]:
    splits = count * cdiv(hidden, tuning.COLUMNS_PER_SPLIT)
    blocks = map(next_power_of_2, (count, hidden, max(_NARROWEST_DOT, logits + 1), splits))
    sizes = Sizes(count, hidden, logits, splits, *blocks)
    project = Launcher(
        mhc_project,
        HIDDEN=hidden,
        LOGITS=logits,
        SPLITS=splits,
        SPLIT_SIZE=tuning.COLUMNS_PER_SPLIT,
        BLOCK_L=sizes.block_logits,
        **tuning.PROJECTION,
    )
    warps = tuning.mix_warps(hidden)
    finish = Launcher(mhc_mix, SIZES=sizes, BLOCK_T=tuning.SINKHORN_TOKENS, num_warps=warps)
    return sizes, project, finish


def mix(call: MixCall) -> None:
    tokens, count, hidden = call.streams.shape
    streams, fn = _streams(call.streams), dense_rows(call.fn)
    sizes, project, finish = _mix_plan(count, hidden, len(fn))
    partials = fn.new_empty(tokens, sizes.splits, sizes.block_logits, dtype=torch.float32)
    grid = cdiv(tokens, tuning.PROJECTION["BLOCK_T"]), sizes.splits
    project(grid, streams, fn, partials, tokens, fn.stride(0))

    logits = Logits(partials, dense_rows(call.scale), dense_rows(call.base), call.norm_eps)
    norm_weight = None if call.norm_weight is None else dense_rows(call.norm_weight)
    sinkhorn_programs = 0 if call.comb is None else cdiv(tokens, tuning.SINKHORN_TOKENS)
    finish(
        (sinkhorn_programs + tokens,),
        *(streams, logits, norm_weight, call.out, call.post, call.comb),
        *(tokens, sinkhorn_programs, call.eps, call.iterations),
    )


@cache
def _adder(count: int, hidden: int) -> Launcher:
    return Launcher(mhc_add, S=count, HIDDEN=hidden, BLOCK=tuning.POST_COLUMNS)


def mhc_post(y: Tensor, streams: Tensor, post: Tensor, comb: Tensor, out: Tensor) -> None:
    y, (tokens, count, hidden) = dense_rows(y), streams.shape
    _adder(count, hidden)(
        (tokens, cdiv(hidden, tuning.POST_COLUMNS)),
        *(y, _streams(streams), post.contiguous(), comb.contiguous(), _streams(out), y.stride(0)),
    )
