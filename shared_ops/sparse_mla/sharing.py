"""Long batches of few heads, in which neighbouring tokens share their gathers.

Such a batch is bound by gathering, and neighbours mostly select the same rows. Four launches:

1. A sample of how many rows neighbours have in common.
2. If that is enough, the union of each group's rows, unless it grows too long.
3. Attention over each union, with the group's heads side by side and a mask.
4. Attention for each token that is left: its group had no union, or its result was NaN, which a
   row that only a neighbour chose can cause.
"""

from collections.abc import Callable
from typing import Any

import torch

from shared_ops.formats import PLAIN
from shared_ops.formats.addressing import kernel_cache
from shared_ops.runtime.arithmetic import cdiv, round_up
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.launch import Launcher
from shared_ops.sparse_mla import tuning
from shared_ops.sparse_mla.call import AttentionCall, SelectedRows
from shared_ops.sparse_mla.kernels.ampere_union import (
    MOST_COLUMNS,
    MOST_SLOTS,
    SAMPLED_TOKENS,
    UNION_GRANULE,
    sparse_mla_overlap,
    sparse_mla_union,
)
from shared_ops.sparse_mla.kernels.groups import has_no_union, is_finished
from shared_ops.sparse_mla.portable import Plan

MOST_UNION_BYTES = 64 * 2**20


class SharedGathers:
    """`plan_for(tiling, **constants)` gives a backend's `Plan`."""

    def __init__(self, grouping: tuning.Grouping, plan_for: Callable[..., Plan]) -> None:
        self._grouping = grouping
        self._sample = Launcher(sparse_mla_overlap, BLOCK=tuning.UNION_BLOCK, num_warps=8)
        self._unite = Launcher(
            sparse_mla_union,
            GROUP=grouping.tokens,
            BLOCK=tuning.UNION_BLOCK,
            num_warps=8,
            maxnreg=tuning.UNION_REGISTERS,
        )
        self._together = plan_for(grouping.together, GROUP=grouping.tokens, SKIP=has_no_union)
        self._alone = plan_for(grouping.alone, SKIP=is_finished)

    def run(self, call: AttentionCall) -> AttentionCall:
        """Attends for the whole groups of a call that suits, and returns the rest of the call."""
        one_plain_cache = call.cache.format is PLAIN and call.extra is None
        if not one_plain_cache or call.batch_invariant or call.columns < tuning.MIN_SHARED_COLUMNS:
            return call
        if not self._alone.is_warm(call):
            self._run_groups(call, 0)
        if not _suits(call):
            return call
        groups = self._grouping.groups_of(len(call.q), gpu_of(call.q.device))
        self._run_groups(call, groups)
        return call.of_tokens(groups * self._grouping.tokens, len(call.q))

    def _run_groups(self, call: AttentionCall, groups: int) -> None:
        """In equal pieces that reuse one scratch buffer. With no groups, it only compiles."""
        size, indices = self._grouping.tokens, call.cache.indices
        capacity = min(self._grouping.longest_union(call.columns), MOST_COLUMNS)
        capacity = round_up(capacity, UNION_GRANULE.value)
        pieces = max(1, cdiv(groups, MOST_UNION_BYTES // (2 * capacity * indices.itemsize)))
        most = cdiv(groups, pieces)
        least_overlap = self._grouping.least_overlap(most, gpu_of(indices.device))
        rows, lengths = indices.new_empty((most, 2, capacity)), indices.new_empty(most)
        overlaps = call.lse.new_empty(SAMPLED_TOKENS.value)
        unions = call.cache._replace(indices=rows[:, 1], lengths=lengths)
        for piece in range(pieces):
            first, end = groups * piece // pieces, groups * (piece + 1) // pieces
            # `batch_invariant` keeps the columns from being split.
            alone = call.of_tokens(first * size, end * size)._replace(batch_invariant=True)
            cache, (tokens, heads) = kernel_cache(*alone.cache), alone.lse.shape
            self._sample((len(overlaps) if tokens else 0,), cache, overlaps, _sampled_span(tokens))
            self._unite(
                (end - first,), cache, overlaps, rows, lengths, alone.lse, heads, capacity,
                least_overlap,
            )  # fmt: skip
            self._together.run(_grouped(alone, size, unions.of_tokens(slice(end - first))))
            self._alone.run(alone)


def _sampled_span(tokens: int) -> int:
    """The token count to give `sparse_mla_overlap`, so that it samples even tokens only.

    It compares each with the next, which is then in the same group. Otherwise every pair may
    straddle two runs of tokens that share.
    """
    whole = tokens - tokens % (2 * SAMPLED_TOKENS.value)
    return whole + 1 if whole else tokens


def _grouped(call: AttentionCall, size: int, unions: SelectedRows) -> AttentionCall:
    """The call whose tokens are groups of `size`, with their heads side by side."""
    tokens, heads, _ = call.q.shape

    def side_by_side(x: torch.Tensor) -> torch.Tensor:
        shape = (tokens // size, size * heads, *x.shape[2:])
        return x.as_strided(shape, (size * x.stride(0), *x.stride()[1:]))

    names = ("q", "out", "max_logits", "lse")
    views: dict[str, Any] = {name: side_by_side(getattr(call, name)) for name in names}
    sink = None if call.attn_sink is None else call.attn_sink.repeat(size)
    return call._replace(cache=unions, attn_sink=sink, **views)


def _suits(call: AttentionCall) -> bool:
    tokens, heads, _ = call.q.shape
    pages, page_size, _ = call.cache.kv.shape
    return (
        tokens * call.columns >= tuning.MIN_SHARED_SELECTIONS
        and tokens >= tuning.MIN_SHARED_TOKENS
        and pages * page_size <= MOST_SLOTS
        and all(x.stride(0) == heads * x.stride(1) for x in (call.q, call.out))
    )
