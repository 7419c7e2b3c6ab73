"""One top-k from the work of several ranks, which share either its tokens or its keys."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from shared_ops import topk_positions
from shared_ops.runtime.arithmetic import cdiv

MOST_GATHERED_BYTES = 64 * 2**20  # of scores, in one exchange


class Ranks(NamedTuple):
    """A group whose ranks all run the same batch."""

    rank: int
    size: int
    all_gather: Callable[[torch.Tensor], torch.Tensor]  # each rank's in turn, along dimension 0


def exchange_bytes(ranks: Ranks, tokens: int, topk: int) -> int:
    """About the most memory that either step below takes, beside the indexer's scratch."""
    selection = 4 * tokens * topk
    return 5 * selection + 3 * min(MOST_GATHERED_BYTES, ranks.size * selection)


def fill_in_turns(
    ranks: Ranks, fill: Callable[[slice, torch.Tensor], object], out: torch.Tensor
) -> None:
    """Each rank calls `fill(rows, target)` for its rows of `out`, and receives the others'.

    Neighbouring tokens see nearly as many keys, so taking turns evens out the work.
    """
    own = out.new_empty(cdiv(len(out), ranks.size), out.shape[1])
    rows = slice(ranks.rank, None, ranks.size)
    fill(rows, own[: len(out[rows])])
    out.copy_(_side_by_side(ranks, own).flatten(0, 1)[: len(out)])


def keep_the_groups_best(ranks: Ranks, positions: torch.Tensor, scores: torch.Tensor) -> None:
    """Of this rank's top-k among its own keys, keeps those in the top-k of all ranks' keys.

    They move to the front of their row of `positions`, and −1 follows. Only scores are exchanged,
    so the lowest rank wins a tie.
    """
    topk = positions.shape[1]
    step = max(1, MOST_GATHERED_BYTES // (scores.itemsize * ranks.size * topk))
    columns = torch.arange(topk, device=positions.device)
    lowest = torch.finfo(scores.dtype).min  # any key beats an empty column
    for own, own_scores in zip(positions.split(step), scores.split(step), strict=True):
        own_scores = own_scores.nan_to_num(nan=lowest).masked_fill_(own < 0, -torch.inf)
        candidates = _side_by_side(ranks, own_scores).flatten(1)
        counts = own.new_full((len(own),), ranks.size * topk)
        # Ascending, so this rank's winners are one run of the row.
        winners = topk_positions(candidates, counts, topk) - ranks.rank * topk
        run = columns + (winners < 0).sum(1, keepdim=True)
        winners = winners.gather(1, run.clamp(max=topk - 1))
        is_own = (run < topk) & (winners < topk)
        own.copy_(own.gather(1, winners.clamp_(0, topk - 1).long()).where(is_own, -1))


def _side_by_side(ranks: Ranks, rows: torch.Tensor) -> torch.Tensor:
    """[rows, ranks, width]"""
    return ranks.all_gather(rows).unflatten(0, (ranks.size, -1)).transpose(0, 1)
