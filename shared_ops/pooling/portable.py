"""The `triton` backend of pooling."""

from functools import cache

from torch import Tensor

from shared_ops.pooling import tuning
from shared_ops.pooling.call import PoolCall
from shared_ops.pooling.kernels.expand import expand_pools
from shared_ops.pooling.kernels.pool import Batch, KernelState, pool_groups, save_members
from shared_ops.rope.portable import kernel_steps
from shared_ops.runtime.arithmetic import cdiv
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.launch import Launcher


@cache
def _pooler(ratio: int, members: int, dim: int, pairs: int, rows: int, page: int) -> Launcher:
    shapes = {"RATIO": ratio, "MEMBERS": members, "DIM": dim, "PAIRS": pairs}
    tile = tuning.pool_tile(members, dim)
    return Launcher(pool_groups, **shapes, ROWS=rows, PAGE=page, **tile, num_stages=1)


@cache
def _saver(width: int, rows: int, page: int) -> Launcher:
    return Launcher(save_members, WIDTH=width, ROWS=rows, PAGE=page, **tuning.save_tile(width))


def gated_pool(call: PoolCall) -> None:
    values, scores, bias = map(dense_rows, (call.values, call.scores, call.bias))
    tokens, width = values.shape
    indices = dense_rows(call.positions), dense_rows(call.request_ids)
    batch = Batch(values, scores, values.stride(0), scores.stride(0), *indices, tokens)
    kept_values, kept_scores, table, page_size = call.state
    strides = *kept_values.stride()[:2], *kept_scores.stride()[:2]
    state = KernelState._make(
        (kept_values, kept_scores, *strides, len(kept_values), table, *table.shape, *table.stride())
    )
    paging = kept_values.shape[1], page_size or 0
    pool = _pooler(call.ratio, call.members, call.out.shape[1], call.steps.pairs, *paging)
    save, blocks = _saver(width, *paging), cdiv(tokens, tuning.save_tile(width)["BLOCK_T"])
    if call.saves_first:
        save((blocks,), batch, state)
    pool((tokens,), batch, state, bias, bias.stride(0), kernel_steps(call.steps), call.out)
    if not call.saves_first:
        save((blocks,), batch, state)


@cache
def _expander(ratio: int) -> Launcher:
    return Launcher(expand_pools, RATIO=ratio, BLOCK=tuning.EXPANDED_COLUMNS)


def pools_to_tokens(pools: Tensor, positions: Tensor, ratio: int, out: Tensor) -> None:
    pools, (tokens, columns) = dense_rows(pools), out.shape
    _expander(ratio)(
        (tokens, cdiv(columns, tuning.EXPANDED_COLUMNS)),
        *(pools, dense_rows(positions), out, pools.shape[1], columns),
        *(pools.stride(0), out.stride(0)),
    )
