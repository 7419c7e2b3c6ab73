"""Pooling in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shared_ops.pooling.call import PoolCall, PoolState
from shared_ops.rope.reference import norm_and_rope
from shared_ops.runtime.torch_helpers import row_pieces


def gated_pool(call: PoolCall) -> None:
    call = call._replace(positions=call.positions.long(), request_ids=call.request_ids.long())
    positions, requests = call.positions, call.request_ids
    live = (positions >= 0) & (requests >= 0) & (requests < len(call.state.table))
    _check_order(requests[live], positions[live], live.nonzero()[:, 0])
    call.out.zero_()
    if call.saves_first:
        _save(call, live.nonzero()[:, 0])
    closing = (live & ((positions + 1) % call.ratio == 0)).nonzero()[:, 0]
    for piece in row_pieces(len(closing), call.members * call.values.shape[1]):
        call.out[closing[piece]] = _entries(call, closing[piece]).to(call.out.dtype)
    if not call.saves_first:
        _save(call, live.nonzero()[:, 0])


def _check_order(requests: Tensor, positions: Tensor, tokens: Tensor) -> None:
    follows = (requests.diff() == 0) & (positions.diff() == 1) & (tokens.diff() == 1)
    if len(requests) - int(follows.sum()) != len(requests.unique()):
        raise ValueError(
            "request_ids must keep a request's tokens together, and its positions count up by one"
        )


def _blocks(state: PoolState, requests: Tensor, positions: Tensor) -> Tensor:
    """The block of each position, or −1."""
    pages = positions // state.page_size if state.page_size else torch.zeros_like(positions)
    listed = (positions >= 0) & (pages < state.table.shape[1])
    blocks = torch.full_like(positions, -1)
    blocks[listed] = state.table[requests.expand_as(pages)[listed], pages[listed]].long()
    return blocks.masked_fill(blocks >= len(state.values), -1)


def _is_in_batch(call: PoolCall, tokens: Tensor, distance: Tensor | int) -> Tensor:
    """Whether the row at that distance from each token holds its request, as far on."""
    others = (tokens + distance).clamp(0, len(call.positions) - 1)
    same = (others == tokens + distance) & (call.request_ids[others] == call.request_ids[tokens])
    return same & (call.positions[others] == call.positions[tokens] + distance)


def _entries(call: PoolCall, tokens: Tensor) -> Tensor:
    """Of the groups that these tokens close."""
    state, closing = call.state, tokens[:, None]
    distance = torch.arange(1 - call.members, 1, device=tokens.device)
    positions = call.positions[closing] + distance
    fresh = _is_in_batch(call, closing, distance)
    blocks = _blocks(state, call.request_ids[closing], positions)
    kept = ~fresh & (blocks >= 0)

    def gather(inputs: Tensor, saved: Tensor) -> Tensor:
        members = inputs[(closing + distance).clamp(min=0)].float()
        members[~fresh] = torch.nan
        members[kept] = saved[blocks[kept], positions[kept] % saved.shape[1]].float()
        return members

    absent = (positions < 0)[..., None]
    values = gather(call.values, state.values).masked_fill(absent, 0)
    scores = gather(call.scores, state.scores) + call.bias[positions % call.ratio]
    scores = scores.masked_fill(absent, -torch.inf)
    if call.overlap:
        values, scores = (_overlapped(x, call.ratio) for x in (values, scores))
    pooled = (scores.softmax(1) * values).sum(1, keepdim=True)
    return norm_and_rope(pooled, positions[:, -call.ratio], call.steps)[:, 0]


def _overlapped(members: Tensor, ratio: int) -> Tensor:
    first, second = members.chunk(2, -1)
    return torch.cat([first[:, :ratio], second[:, ratio:]], 1)


def _save(call: PoolCall, tokens: Tensor) -> None:
    state, positions = call.state, call.positions[tokens]
    rows = state.values.shape[1]
    superseded = _is_in_batch(call, tokens, rows)
    if state.page_size:
        superseded &= positions % state.page_size + rows < state.page_size
    blocks = _blocks(state, call.request_ids[tokens], positions)
    written = ~superseded & (blocks >= 0)
    tokens, blocks, places = tokens[written], blocks[written], positions[written] % rows
    for piece in row_pieces(len(tokens), call.values.shape[1]):
        for inputs, saved in ((call.values, state.values), (call.scores, state.scores)):
            saved[blocks[piece], places[piece]] = inputs[tokens[piece]].to(saved.dtype)


def pools_to_tokens(pools: Tensor, positions: Tensor, ratio: int, out: Tensor) -> None:
    columns, topk = torch.arange(out.shape[1], device=out.device), pools.shape[1]
    for piece in row_pieces(*out.shape):
        position = positions[piece, None].long()
        seen = torch.where((position >= 0) & (position < 1 << 31), position + 1, 0)
        closed, place = seen // ratio, columns - seen % ratio
        pool = F.pad(pools[piece], (0, 1), value=-1).gather(1, (place // ratio).clamp(0, topk))
        chosen = torch.where((pool >= 0) & (pool < closed), pool * ratio + place % ratio, -1)
        out[piece] = torch.where(place < 0, seen + place, chosen)
