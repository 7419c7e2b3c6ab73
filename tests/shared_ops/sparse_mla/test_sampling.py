"""The sample that decides whether a batch shares its gathers."""

import pytest
import torch

from shared_ops.formats import PLAIN
from shared_ops.formats.addressing import kernel_cache
from shared_ops.runtime.launch import Launcher
from shared_ops.sparse_mla.kernels.ampere_union import SAMPLED_TOKENS, sparse_mla_overlap
from shared_ops.sparse_mla.sharing import _sampled_span


@pytest.mark.parametrize("tokens", [2048, 4096, 3000])
def test_runs_of_tokens_that_share_are_found_whatever_their_period(device, tokens):
    """Each run of eight has 24 of its 32 rows in common, and none with the next run."""
    token, column = torch.arange(tokens, device=device)[:, None], torch.arange(32, device=device)
    indices = (torch.where(column < 24, token // 8 * 8, token) * 32 + column).int()
    cache = kernel_cache(indices.new_zeros(1, 1, 16).expand(tokens * 32, 1, 16), PLAIN, indices)
    overlaps = torch.zeros(SAMPLED_TOKENS.value, device=device)
    launch = Launcher(sparse_mla_overlap, BLOCK=32)
    launch((len(overlaps),), cache, overlaps, _sampled_span(tokens))
    torch.testing.assert_close(overlaps, torch.full_like(overlaps, 0.75))
