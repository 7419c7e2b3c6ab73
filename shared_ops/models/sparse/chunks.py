"""Long prefill chunks over an fp8 cache, whose rows are decoded once.

The fp8 kernels decode a row again for every token that selects it. A chunk's tokens all select
among one request's rows, so those are decoded into scratch, and the 16-bit kernels run on that.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from shared_ops import positions_to_slots, read_mla_cache, sparse_mla_attention
from shared_ops.runtime.arithmetic import cdiv

MOST_SCRATCH_BYTES = 256 * 2**20  # of decoded rows: 233,000 of 576 values in 16 bits
# On an H100, at top-2048 of 32,768 rows and 16 / 64 heads, decoding first saves 2 / 51 µs at 16
# uses of a row, 39 / 134 µs at 512 tokens and 117 / 299 at 1,024. It costs the host 190 µs.
MIN_TOKENS = 1024
_MIN_USES_OF_A_ROW = 16


class Chunk(NamedTuple):
    """One request's tokens in a batch, and every slot that they may select."""

    tokens: slice
    slots: torch.Tensor


def long_requests(token_counts: Iterable[int]) -> dict[int, slice]:
    """By request, the tokens of a batch's long chunks, from the host's count of each request's."""
    bounds = enumerate(pairwise(accumulate(token_counts, initial=0)))
    return {request: slice(*ends) for request, ends in bounds if ends[1] - ends[0] >= MIN_TOKENS}


def long_chunks(
    token_counts: Iterable[int], block_table: torch.Tensor, page_size: int, max_keys: int
) -> list[Chunk]:
    """A batch's long chunks, from the host's count of each request's tokens.

    `block_table` is [requests, pages] of the latent cache, and no request has over `max_keys`.
    """
    chunks = []
    for request, tokens in long_requests(token_counts).items():
        pages = block_table[request, : cdiv(max_keys, page_size), None]
        slots = pages * page_size + torch.arange(page_size, device=pages.device)
        chunks.append(Chunk(tokens, slots.flatten()[:max_keys]))
    return chunks


def repays_decoding(tokens: slice, rows: int, q: torch.Tensor, topk: int) -> bool:
    """Never while a CUDA graph is captured, since its replays hold other requests."""
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    fits = rows * q.shape[2] * q.itemsize <= MOST_SCRATCH_BYTES
    return fits and (tokens.stop - tokens.start) * min(topk, rows) >= _MIN_USES_OF_A_ROW * rows


def worth_decoding(chunks: Sequence[Chunk], q: torch.Tensor, topk: int) -> list[Chunk]:
    return [chunk for chunk in chunks if repays_decoding(chunk.tokens, len(chunk.slots), q, topk)]


def attend_in_parts(
    q: torch.Tensor,
    cache: torch.Tensor,
    selected: torch.Tensor,
    lengths: torch.Tensor,
    scale: float,
    d_v: int,
    kv_format: str,
    chunks: Sequence[Chunk],
) -> torch.Tensor:
    """The output of `sparse_mla_attention`. Tokens between the chunks read the cache itself."""
    out = q.new_empty((*q.shape[:2], d_v))

    def attend(tokens: slice, slots: torch.Tensor | None = None) -> None:
        if not len(queries := q[tokens]):
            return
        kv, indices, stored_as = cache, selected[tokens], kv_format
        if slots is not None:
            (kv, indices), stored_as = (
                _decode_rows(cache, kv_format, slots, indices, queries),
                "plain",
            )
        sparse_mla_attention(
            queries, kv, indices, scale, d_v,
            topk_length=lengths[tokens], kv_format=stored_as, out=out[tokens],
        )  # fmt: skip

    done = 0
    for chunk in chunks:
        attend(slice(done, chunk.tokens.start))
        attend(*chunk)
        done = chunk.tokens.stop
    attend(slice(done, None))
    return out


def _decode_rows(
    cache: torch.Tensor,
    kv_format: str,
    slots: torch.Tensor,
    selected: torch.Tensor,
    q: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A plain cache for `q` with the rows in `slots`, and `selected` as slots of that cache.

    A selected slot that `slots` lacks gets a row of NaN, so that it cannot drop out in silence.
    """
    count, slot_count = len(slots), cache.shape[0] * cache.shape[1]
    rows = q.new_empty((count + 1, 1, q.shape[2]))
    read_mla_cache(cache, slots, rows[:count, 0], kv_format=kv_format)
    rows[count].fill_(torch.nan)
    # A table's stale end may repeat a slot, whose copies are alike, or lie outside the cache:
    # those go to one spare entry.
    places = selected.new_full((slot_count + 1,), count)
    places[slots.clamp(-1, slot_count)] = torch.arange(count, dtype=torch.int32, device=q.device)
    return rows, positions_to_slots(selected, places[None, :-1], selected.new_zeros(len(q)), 1)
