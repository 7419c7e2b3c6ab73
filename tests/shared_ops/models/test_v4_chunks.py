"""DeepSeek V4's prefill chunks, whose fp8 rows are decoded once."""

import pytest
import torch

from shared_ops.models.v4 import chunks
from shared_ops.models.v4.caches import Pages, Reach
from shared_ops.models.v4.chunks import Seen, attend_to_both
from tests.shared_ops.sparse_mla.problems import BF16, as_pages, exact, random_rows

FORMAT, WINDOW, RATIO = "fp8_dsv4", 8, 4
# A decode, a chunk from the prompt's start, another decode, a later chunk, and padding.
POSITIONS = [30, *range(11), 21, *range(17, 26), 0]
REQUESTS = [0, *[1] * 11, 2, *[3] * 9, -1]


def pages(device, page_size, per_request):
    count = 4 * per_request
    rows = random_rows(count * page_size, 512, BF16, FORMAT, device)
    table = torch.randperm(count, device=device).view(4, -1).int()
    return Pages(as_pages(rows, page_size, FORMAT), table)


@pytest.mark.parametrize(
    ("long", "formats"),
    [
        ([slice(1, 12), slice(13, 22)], ["plain"] * 2 + [FORMAT] * 3),
        ([], [FORMAT]),
    ],
)
def test_a_mixed_batch_matches_float64(device, monkeypatch, long, formats):
    ids = torch.tensor(REQUESTS, dtype=torch.int32, device=device)
    reach = Reach.of(torch.tensor(POSITIONS, device=device), WINDOW, [RATIO])
    window, counts = (
        Seen(pages(device, 16, 2), reach.window, reach.window_counts),
        reach.entry_counts,
    )
    picks = (torch.rand(len(ids), 5, device=device) * counts[RATIO][:, None]).int()
    entries = Seen(pages(device, 2, 4), picks, counts[RATIO])
    q = torch.randn(len(ids), 3, 512, dtype=BF16, device=device)
    slots = window.pages.slots(window.rows, ids)
    options = {"kv_format": FORMAT, "attn_sink": torch.randn(3, device=device)}
    attend, seen = chunks.sparse_mla_attention, []

    def noting(*operands, **named):
        seen.append(named.get("kv_format", "plain"))
        return attend(*operands, **named)

    monkeypatch.setattr(chunks, "sparse_mla_attention", noting)
    out = attend_to_both(q, window, slots, entries, ids, long, 7, **options)
    expected, _, _ = exact(
        q, window.pages.cache, slots, 512**-0.5, topk_length=window.counts, **options,
        extra_kv=entries.pages.cache, extra_indices=entries.pages.slots(picks, ids),
        extra_topk_length=entries.counts,
    )  # fmt: skip
    torch.testing.assert_close(out.double(), expected, atol=1e-2, rtol=1e-2)
    assert seen == formats
