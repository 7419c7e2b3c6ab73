"""The indexer in plain PyTorch. It reads the batch's lengths on the host."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from shared_ops.formats.index_page import E4M3, index_cache_views
from shared_ops.indexer.call import PagedKeys

_TILE_ELEMENTS = 1 << 22  # in the largest intermediate tensor
_KEYS_PER_TILE = 4096  # of one product
_KEYS_PER_SORT = 1 << 20
_UNSEEN = float("-inf")


def indexer_scores(
    q: torch.Tensor, weights: torch.Tensor, keys: PagedKeys, out: torch.Tensor
) -> None:
    for request, tokens, counts in _token_groups(q, keys):
        for span in _slices(int(counts.max()), _KEYS_PER_SORT):
            scores = _score(q, weights, keys, request, tokens, span)
            unseen = _positions(span, q.device) >= counts[:, None]
            out[tokens, span] = scores.masked_fill_(unseen, _UNSEEN)


def topk_positions(scores: torch.Tensor, key_counts: torch.Tensor, out: torch.Tensor) -> None:
    width, topk = scores.shape[1], out.shape[1]
    for tokens in _slices(len(scores), _TILE_ELEMENTS // max(width, topk)):
        counts = key_counts[tokens].clamp(0, width)
        out[tokens] = _best_positions(partial(_columns, scores[tokens]), counts, topk)


def indexer_topk(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: PagedKeys,
    as_slots: bool,
    out: torch.Tensor,
    scores: torch.Tensor | None = None,
) -> None:
    out.fill_(-1)
    if scores is not None:
        scores.fill_(_UNSEEN)
    for request, tokens, counts in _token_groups(q, keys, out.shape[1]):
        score = partial(_score, q, weights, keys, request, tokens)
        picked = _best_positions(score, counts, out.shape[1])
        if scores is not None:
            scores[tokens] = _scores_at(score, picked)
        if as_slots:
            picked = torch.where(picked >= 0, _slots(keys, request, picked.clamp(min=0)), -1)
        out[tokens] = picked.int()


def _scores_at(score: Callable[[slice], torch.Tensor], picked: torch.Tensor) -> torch.Tensor:
    found = torch.full(picked.shape, _UNSEEN, dtype=torch.float32, device=picked.device)
    for span in _slices(int(picked.max()) + 1, _KEYS_PER_SORT):
        nearest = picked.clamp(span.start, span.stop - 1)
        found = score(span).gather(1, nearest - span.start).where(nearest == picked, found)
    return found


def _slices(size: int, step: int) -> Iterator[slice]:
    step = max(1, step)
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def _positions(span: slice, device: torch.device) -> torch.Tensor:
    return torch.arange(span.start, span.stop, device=device)


def _columns(scores: torch.Tensor, span: slice) -> torch.Tensor:
    return scores[:, span]


def _token_groups(
    q: torch.Tensor, keys: PagedKeys, topk: int = 1
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """A request, a few of its tokens, and their key counts."""
    _, heads, dim = q.shape
    counts = keys.key_counts.clamp(max=keys.capacity)
    live = (counts > 0) & (keys.request_ids >= 0) & (keys.request_ids < len(keys.block_table))
    for request in keys.request_ids[live].unique().tolist():
        tokens = (live & (keys.request_ids == request)).nonzero()[:, 0]
        longest = int(counts[tokens].max())
        per_token = max(longest, topk, heads * max(dim, min(longest, _KEYS_PER_TILE)))
        for group in tokens.split(max(1, _TILE_ELEMENTS // per_token)):
            yield request, group, counts[group]


def _slots(keys: PagedKeys, request: int, positions: torch.Tensor) -> torch.Tensor:
    """-1 where the page is outside the cache."""
    pages, page_size, _ = keys.cache.shape
    page = keys.block_table[request, positions // page_size].long()
    return (page * page_size + positions % page_size).masked_fill_((page < 0) | (page >= pages), -1)


def _score(
    q: torch.Tensor,
    weights: torch.Tensor,
    keys: PagedKeys,
    request: int,
    tokens: torch.Tensor,
    span: slice,
) -> torch.Tensor:
    """In float64, where e4m3 products sum exactly, so a batch's shape cannot break a tie."""
    slots, page_size = _slots(keys, request, _positions(span, q.device)), keys.cache.shape[1]
    scores = weights.new_full((len(tokens), len(slots)), _UNSEEN)
    values, scales = index_cache_views(keys.cache)
    queries = q.view(torch.uint8)[tokens].view(E4M3).double()
    head_weights = weights[tokens, None].double()
    for columns in (slots >= 0).nonzero()[:, 0].split(_KEYS_PER_TILE):
        where = (slots[columns] // page_size, slots[columns] % page_size)
        k = values.view(torch.uint8)[where].view(E4M3).double()
        summed = (head_weights @ (queries @ k.T).relu_())[:, 0]
        scores[:, columns] = (summed * scales[where]).float()
    return scores


def _best_positions(
    score: Callable[[slice], torch.Tensor], counts: torch.Tensor, topk: int
) -> torch.Tensor:
    """[tokens, topk]. `score` gives a span of keys; only the best so far are carried between."""
    longest, device = int(counts.max()), counts.device
    if longest <= topk:  # every key is picked, whatever it scores
        best = torch.arange(topk, device=device)
        return torch.where(best < counts[:, None], best, -1)
    best = torch.empty(len(counts), 0, dtype=torch.long, device=device)
    best_scores = best.float()
    for span in _slices(longest, _KEYS_PER_SORT):
        scores, positions = score(span), _positions(span, device).expand(len(counts), -1)
        scores = scores.masked_fill(scores.isnan() | (positions >= counts[:, None]), _UNSEEN)
        scores, positions = torch.cat([best_scores, scores], 1), torch.cat([best, positions], 1)
        kept = scores.argsort(dim=1, descending=True, stable=True)[:, :topk]
        best_scores, best = scores.gather(1, kept), positions.gather(1, kept)
    best = best.sort(dim=1).values
    return best.masked_fill_(best >= counts[:, None], -1)
