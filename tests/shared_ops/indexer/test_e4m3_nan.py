"""Another writer may leave a NaN byte under a finite scale, in a key or in a query."""

import torch

from shared_ops import index_cache_views, indexer_scores
from tests.shared_ops.indexer.batches import each_scorer, expected_scores, make_batch


@each_scorer
def test_it_spoils_the_scores_of_its_key_or_token_alone(device, backend):
    batch = make_batch([(4, 64), (1, 64)], device)  # a group of tokens, and a lone one
    keys, q = index_cache_views(batch.cache)[0].view(torch.uint8), batch.q.view(torch.uint8)
    for place in range(8):
        keys[:, place, 17 * place] = 0x7F if place < 4 else 0xFF
        q[..., 17 * place] = 0xB8 if place < 4 else 0x38  # ∓1: relu would hide a huge product
    q[1, 2, 5] = 0xFF
    scores = indexer_scores(*batch, max_keys=64, backend=backend).cpu()
    assert scores[:, :8].isnan().all()
    assert scores[1, :62].isnan().all()
    assert torch.equal(scores.isnan(), expected_scores(batch, 64).isnan())
