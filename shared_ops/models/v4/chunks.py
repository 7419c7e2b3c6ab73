"""DeepSeek V4's attention over a batch whose long prefill chunks decode their fp8 rows once.

The reason is that of `models/sparse/chunks.py`. Here the tokens name rows by their numbers within
the request, which index the decoded rows as they are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shared_ops import read_mla_cache, sparse_mla_attention
from shared_ops.models.v4.caches import Pages
from shared_ops.runtime.arithmetic import round_up

_ROWS_GRANULE = 16  # a stride that it does not divide would compile another kernel


class Seen(NamedTuple):
    """The rows of one cache that each token attends to."""

    pages: Pages
    rows: torch.Tensor  # int32 [tokens, columns], numbered within the request
    counts: torch.Tensor  # int32 [tokens]: later columns are ignored


def attend_to_both(
    q: torch.Tensor,
    window: Seen,
    window_slots: torch.Tensor,
    entries: Seen,
    request_ids: torch.Tensor,
    chunks: Sequence[slice],
    most_entries: int,
    *,
    kv_format: str,
    attn_sink: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The output, over a window and entries. Tokens between the chunks read the caches themselves.

    `window.rows` counts down from each token's position, and `window_slots` are their slots. A
    chunk holds consecutive tokens of one request, which has at most `most_entries`.
    """
    result = q.new_empty(q.shape) if out is None else out

    def attend(tokens: slice, kv: torch.Tensor, indices: torch.Tensor, **options: Any) -> None:
        sparse_mla_attention(
            q[tokens], kv, indices, q.shape[2] ** -0.5, q.shape[2],
            topk_length=window.counts[tokens], extra_topk_length=entries.counts[tokens],
            attn_sink=attn_sink, out=result[tokens], **options,
        )  # fmt: skip

    def decoded(pages: Pages, slots: torch.Tensor) -> torch.Tensor:
        rows = q.new_empty((round_up(len(slots), _ROWS_GRANULE), 1, q.shape[2]))
        read_mla_cache(pages.cache, slots, rows[: len(slots), 0], kv_format=kv_format)
        return rows

    for tokens in chunks:
        reached, slots = window.rows[tokens], window_slots[tokens]
        # The rows before the first token's, then each token's own.
        in_order = torch.cat([slots[0, 1:].flip(0), slots[:, 0]])
        count = round_up(most_entries, _ROWS_GRANULE)
        numbers = torch.arange(count, dtype=torch.int32, device=q.device)[None]
        all_entries = entries.pages.slots(numbers, request_ids[tokens][:1])[0]
        attend(
            *(tokens, decoded(window.pages, in_order), reached - reached[0, -1]),
            extra_kv=decoded(entries.pages, all_entries),
            extra_indices=entries.rows[tokens],
        )

    starts = [0, *(chunk.stop for chunk in chunks)]
    stops = [*(chunk.start for chunk in chunks), len(q)]
    if between := [slice(*ends) for ends in zip(starts, stops, strict=True) if ends[0] < ends[1]]:
        entry_slots = entries.pages.slots(entries.rows, request_ids)
    for tokens in between:
        attend(
            *(tokens, window.pages.cache, window_slots[tokens]),
            extra_kv=entries.pages.cache,
            extra_indices=entry_slots[tokens],
            kv_format=kv_format,
        )
    return result
