"""Pooling's public functions: checks, allocation and dispatch."""

import torch
from torch import Tensor

from shared_ops.pooling.backends import GATED_POOL, POOLS_TO_TOKENS
from shared_ops.pooling.call import PoolCall, PoolState
from shared_ops.rope.call import NormRope, check_rope
from shared_ops.runtime.checks import (
    INDEX_DTYPES,
    INT32,
    check_dense_rows,
    check_flag,
    check_int,
    check_not_empty,
    check_positive,
    check_tensor,
)
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.replay import replayed
from shared_ops.runtime.torch_ops import opaque_op


@forward_only
@replayed
def gated_pool(
    values: Tensor, scores: Tensor, bias: Tensor, state: PoolState,
    positions: Tensor, request_ids: Tensor,
    *, overlap: bool = False, norm_weight: Tensor | None = None, norm_eps: float = 1e-6,
    rope: tuple[Tensor, ...] | None = None, out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:  # fmt: skip
    """Pool each group of `ratio` tokens into one entry, and keep the tokens for later steps.

    In each channel, a softmax of `scores + bias` over the group's tokens weights their values.
    The result does not depend on where a request is cut into steps.

    Args:
        values, scores: `[tokens, width]`.
        bias: `[ratio, width]`, a row for each place in a group.
        state: The tokens of earlier steps. This step's are added in place.
        positions: int32 or int64 `[tokens]`. A request's tokens are adjacent, and count up by one.
        request_ids: int32 or int64 `[tokens]`, each token's row of the state's table. A token
            outside the table, or at a negative position, is padding and touches no state.
        overlap: An entry is half as wide, and pools the first halves of the previous group, if
            there is one, with the second halves of its own.
        norm_weight: `[dim]`. If given, entries are RMS-normed and multiplied by it.
        norm_eps: Added to the mean square.
        rope: As for `apply_rope`. If given, an entry is turned by its group's first position.
        out_dtype: The result's, if not that of `values`.
        backend: A backend's name, or None for the fastest that supports the call.

    Returns:
        `[tokens, dim]`. A group's last token has its entry, and every other token has zeros.
    """
    check_tensor("values", values, ("tokens", "width"), FLOAT_DTYPES)
    (tokens, width), device = values.shape, values.device
    check_tensor("scores", scores, (tokens, width), (values.dtype,), device)
    check_tensor("bias", bias, ("ratio", width), FLOAT_DTYPES, device)
    check_not_empty("bias", bias)
    check_tensor("positions", positions, (tokens,), INDEX_DTYPES, device)
    check_tensor("request_ids", request_ids, (tokens,), INDEX_DTYPES, device)
    check_flag("overlap", overlap)
    if overlap and width % 2:
        raise ValueError(f"overlap needs values of an even width; got {width}")
    halves = 2 if overlap else 1
    dim = width // halves
    _check_state(state, values, bias.shape[0] * halves)
    if norm_weight is not None:
        check_tensor("norm_weight", norm_weight, (dim,), FLOAT_DTYPES, device)
    check_positive("norm_eps", norm_eps)
    if rope is not None:
        check_rope(rope, dim, device)
    if out_dtype is not None and out_dtype not in FLOAT_DTYPES:
        raise TypeError(f"out_dtype must be float16, bfloat16 or float32; got {out_dtype}")
    out = values.new_empty((tokens, dim), dtype=out_dtype)
    cos, sin = (None, None) if rope is None else rope
    _gated_pool(
        values, scores, bias, *state, positions, request_ids, overlap,
        norm_weight, float(norm_eps), cos, sin, out, backend,
    )  # fmt: skip
    return out


def _check_state(state: PoolState, values: Tensor, members: int) -> None:
    if not isinstance(state, PoolState):
        raise TypeError(f"state must be a PoolState; got {type(state).__name__}")
    device, shape = values.device, ("blocks", "rows", values.shape[1])
    exact = (values.dtype,) if values.dtype == torch.float32 else (values.dtype, torch.float32)
    check_tensor("state.values", state.values, shape, exact, device)
    kept = state.values
    check_tensor("state.scores", state.scores, tuple(kept.shape), (kept.dtype,), device)
    check_dense_rows("state.values", state.values)
    check_dense_rows("state.scores", state.scores)
    check_tensor("state.table", state.table, ("requests", "pages"), INDEX_DTYPES, device)
    needed = max(1, members - 1)
    if state.page_size is not None:
        check_int("state.page_size", state.page_size, 1)
        needed = min(needed, state.page_size)
    if kept.shape[1] < needed:
        raise ValueError(
            f"state must have at least {needed} rows in a block, for pools of {members} tokens; "
            f"got {kept.shape[1]}"
        )


@opaque_op("gated_pool", mutates=("state_values", "state_scores", "out"))
def _gated_pool(
    values: Tensor, scores: Tensor, bias: Tensor,
    state_values: Tensor, state_scores: Tensor, table: Tensor, page_size: int | None,
    positions: Tensor, request_ids: Tensor, overlap: bool,
    norm_weight: Tensor | None, norm_eps: float, cos: Tensor | None, sin: Tensor | None,
    out: Tensor, backend: str | None,
) -> None:  # fmt: skip
    # Under torch.compile, PyTorch rebuilds a written slice as if its base had no storage offset.
    if state_values.shape != state_scores.shape or state_values.shape[2] != values.shape[1]:
        raise ValueError("state lost its shape in tracing: slice it outside the compiled function")
    run = GATED_POOL.select(backend, values.device, values.dtype, dim=out.shape[1])
    if out.numel():
        state = PoolState(state_values, state_scores, table, page_size)
        steps = NormRope(norm_weight, None if norm_weight is None else norm_eps, cos, sin)
        run(PoolCall(values, scores, bias, state, positions, request_ids, overlap, steps, out))


@forward_only
@replayed
def pools_to_tokens(
    pools: Tensor, positions: Tensor, ratio: int,
    *, out: Tensor | None = None, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """The positions that a token attends to: its open pool's, then those of its chosen pools.

    Args:
        pools: int32 `[tokens, topk]`, as `indexer_topk` gives them. A pool that is negative, or
            not yet closed at the token's position, gives −1 for each of its tokens.
        positions: int32 or int64 `[tokens]`. One outside 0 to 2³¹ − 1 gives a row of −1.
        ratio: The tokens of a pool.
        out: Where to put the result. It may have more columns, which are set to −1.
        backend: A backend's name, or None for the fastest that supports the call.

    Returns:
        int32 `[tokens, topk · ratio + ratio − 1]`. The open pool takes only the
        `(position + 1) % ratio` columns that it fills: where `pools` has its −1s last, so has
        the result.
    """
    check_tensor("pools", pools, ("tokens", "topk"), INT32)
    tokens, topk = pools.shape
    check_tensor("positions", positions, (tokens,), INDEX_DTYPES, pools.device)
    check_int("ratio", ratio, 1)
    columns = topk * ratio + ratio - 1
    if out is None:
        out = pools.new_empty((tokens, columns))
    else:
        check_tensor("out", out, (tokens, "columns"), INT32, pools.device)
        check_dense_rows("out", out)
        if out.shape[1] < columns:
            raise ValueError(f"out must have at least {columns} columns; got {out.shape[1]}")
    _pools_to_tokens(pools, positions, ratio, out, backend)
    return out


@opaque_op("pools_to_tokens", mutates=("out",))
def _pools_to_tokens(
    pools: Tensor, positions: Tensor, ratio: int, out: Tensor, backend: str | None
) -> None:
    run = POOLS_TO_TOKENS.select(backend, pools.device, pools.dtype)
    if out.numel():
        run(pools, positions, ratio, out)
