"""The indexer in plain PyTorch. It reads the batch's lengths on the host."""

from collections.abc import Iterator

import torch

from shared_ops.indexer.layout import E4M3, SMALLEST_PEAK, PagedKeys, index_cache_views

_TILE_ELEMENTS = 1 << 22
_KEYS_PER_TILE = 4096
_UNSEEN = float("-inf")


def quantize_e4m3(
    x: torch.Tensor, weights: torch.Tensor | None, values: torch.Tensor, scales: torch.Tensor
) -> None:
    rounded, row_scales = _round_rows(x)
    values.copy_(rounded)
    scales.copy_(row_scales if weights is None else row_scales * weights)


def write_index_cache(k: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
    pages, page_size, _ = cache.shape
    slots = slots.long()
    kept = (slots >= 0) & (slots < pages * page_size)
    where = (slots[kept] // page_size, slots[kept] % page_size)
    rounded, row_scales = _round_rows(k[kept])
    values, scales = index_cache_views(cache)
    values.view(torch.uint8)[where] = rounded.view(torch.uint8)
    scales[where] = row_scales


def indexer_scores(
    q: torch.Tensor, weights: torch.Tensor, keys: PagedKeys, out: torch.Tensor
) -> None:
    for tokens, counts, slots in _token_groups(q, keys):
        scores = _score(q, weights, tokens, keys.cache, slots)
        out[tokens, : len(slots)] = scores.masked_fill_(~_seen(scores, counts), _UNSEEN)


def topk_positions(scores: torch.Tensor, key_counts: torch.Tensor, out: torch.Tensor) -> None:
    out.fill_(-1)
    rows = max(1, _TILE_ELEMENTS // max(1, scores.shape[1]))
    for start in range(0, len(scores), rows):
        tokens = slice(start, start + rows)
        positions = _best_positions(scores[tokens], key_counts[tokens], out.shape[1])
        out[tokens, : positions.shape[1]] = positions


def indexer_topk(
    q: torch.Tensor, weights: torch.Tensor, keys: PagedKeys, as_slots: bool, out: torch.Tensor
) -> None:
    out.fill_(-1)
    topk = out.shape[1]
    for tokens, counts, slots in _token_groups(q, keys):
        if len(slots) > topk:
            scores = _score(q, weights, tokens, keys.cache, slots)
        else:  # every key is picked, whatever it scores
            scores = weights.new_zeros(len(tokens), len(slots))
        picked = _best_positions(scores, counts, topk)
        if as_slots:
            picked = torch.where(picked >= 0, slots[picked], -1)
        out[tokens, : picked.shape[1]] = picked.int()


def _round_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    x = x.float()
    peak = x.abs().amax(-1).clamp_min(SMALLEST_PEAK)
    mantissa, exponent = torch.frexp(peak)  # 448 is 0.875 · 2⁹
    scales = torch.ldexp(torch.ones_like(peak), exponent - 9 + (mantissa > 0.875))
    finite = peak.isfinite()
    values = torch.where(finite[..., None], x / scales[..., None], 0.0)
    return values.to(E4M3), scales.masked_fill_(~finite, float("nan"))


def _token_groups(
    q: torch.Tensor, keys: PagedKeys
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """A few tokens of one request, their key counts, and the slots of those keys (-1 if absent)."""
    pages, page_size, _ = keys.cache.shape
    counts = keys.key_counts.clamp(max=keys.capacity)
    live = (counts > 0) & (keys.request_ids >= 0) & (keys.request_ids < len(keys.block_table))
    for request in keys.request_ids[live].unique().tolist():
        tokens = (live & (keys.request_ids == request)).nonzero()[:, 0]
        positions = torch.arange(int(counts[tokens].max()), device=q.device)
        page = keys.block_table[request, positions // page_size].long()
        slots = page * page_size + positions % page_size
        slots.masked_fill_((page < 0) | (page >= pages), -1)
        per_token = max(len(slots), q.shape[1] * max(q.shape[2], min(len(slots), _KEYS_PER_TILE)))
        for group in tokens.split(max(1, _TILE_ELEMENTS // per_token)):
            yield group, counts[group], slots[: int(counts[group].max())]


def _score(
    q: torch.Tensor,
    weights: torch.Tensor,
    tokens: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
) -> torch.Tensor:
    """In float64, where e4m3 products sum exactly, so a batch's shape cannot break a tie."""
    scores = weights.new_full((len(tokens), len(slots)), _UNSEEN)
    values, scales = index_cache_views(cache)
    queries = q.view(torch.uint8)[tokens].view(E4M3).double()
    head_weights = weights[tokens, None].double()
    for positions in (slots >= 0).nonzero()[:, 0].split(_KEYS_PER_TILE):
        where = (slots[positions] // cache.shape[1], slots[positions] % cache.shape[1])
        k = values.view(torch.uint8)[where].view(E4M3).double()
        summed = (head_weights @ (queries @ k.T).relu_())[:, 0]
        scores[:, positions] = (summed * scales[where]).float()
    return scores


def _seen(scores: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    return torch.arange(scores.shape[1], device=scores.device) < counts[:, None]


def _best_positions(scores: torch.Tensor, counts: torch.Tensor, topk: int) -> torch.Tensor:
    ranked = scores.masked_fill(scores.isnan() | ~_seen(scores, counts), _UNSEEN)
    best = ranked.argsort(dim=1, descending=True, stable=True)[:, :topk].sort(dim=1).values
    return best.masked_fill_(best >= counts[:, None], -1)
