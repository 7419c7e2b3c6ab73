"""A CUDA graph keeps the metadata that it was captured with, so each step must refill that."""

from itertools import accumulate
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from shared_ops.models.sparse.ranks import Ranks

pytestmark = pytest.mark.slow

REQUESTS = 4  # in the graph
RUN = 4
each_rank = pytest.mark.parametrize("rank", [None, 0, 1], ids="rank {} of 2".format)


def new_builder(monkeypatch, rank):
    """`rank` is one of two that share the keys, or None."""
    from vllm_plugin.sparse_mla.metadata import Sharing, TokenMetadataBuilder

    keys = None if rank is None else Ranks(rank, 2, None)
    sharing = Sharing(keys, None, 1, SimpleNamespace(cp_kv_cache_interleave_size=RUN))
    monkeypatch.setattr(Sharing, "of", lambda config: sharing)
    config = Mock()
    config.scheduler_config.max_num_batched_tokens = 32
    config.compilation_config.max_cudagraph_capture_size = 16
    config.compilation_config.static_forward_context = {"layer": Mock()}
    spec = SimpleNamespace(real_page_size_bytes=16, dtype=torch.uint8, block_size=16)
    return TokenMetadataBuilder(spec, ["layer"], config, torch.device("cpu"))


class RunnerBuffers:
    """As vLLM's runner fills its own: in place, and with empty requests for padding."""

    def __init__(self, width):
        self.width = width
        self.starts = torch.zeros(REQUESTS + 1, dtype=torch.int32)
        self.lengths = torch.zeros(REQUESTS, dtype=torch.int32)

    def fill(self, lengths):
        padding = [0] * (REQUESTS - len(lengths))
        self.lengths[:] = torch.tensor(lengths + padding)
        self.starts[1:] = torch.tensor([*accumulate([self.width] * len(lengths) + padding)])
        return SimpleNamespace(
            num_actual_tokens=REQUESTS * self.width,
            num_reqs=REQUESTS,
            query_start_loc=self.starts,
            query_start_loc_cpu=self.starts.clone(),
            seq_lens=self.lengths,
            max_seq_len=max(lengths),
            block_table_tensor=None,
            slot_mapping=None,
        )


def keys_seen(metadata):
    """Each token's request and key count, or None for one that reads nothing."""
    pairs = zip(metadata.request_ids.tolist(), metadata.key_counts.tolist(), strict=True)
    return [(request, keys) if request >= 0 and keys > 0 else None for request, keys in pairs]


def expected_keys(lengths, width, rank):
    seen = [
        (request, sum(rank in (None, position // RUN % 2) for position in range(keys)))
        for request, length in enumerate(lengths)
        for keys in range(length - width + 1, length + 1)
    ]
    return [pair if pair[1] else None for pair in seen] + [None] * (REQUESTS * width - len(seen))


@each_rank
def test_verification_refills_the_captured_tensors(monkeypatch, rank):
    builder, buffers = new_builder(monkeypatch, rank), RunnerBuffers(width=4)
    captured = builder.build_for_cudagraph_capture(buffers.fill([4] * REQUESTS))
    for lengths in ([70, 5, 129], [9], [64, 65, 66, 67]):
        eager = builder.build(0, buffers.fill(lengths))
        assert keys_seen(captured) == expected_keys(lengths, 4, rank)
        assert eager.max_keys >= eager.key_counts[eager.request_ids >= 0].max()


@each_rank
def test_draft_steps_in_a_graph_see_what_eager_ones_do(monkeypatch, rank):
    """A replay calls no `build`: the graph holds only `update_draft_decode_metadata`."""
    builder, eager = (new_builder(monkeypatch, rank) for _ in range(2))
    buffers = RunnerBuffers(width=1)
    captured = builder.build_for_cudagraph_capture(buffers.fill([1] * REQUESTS))
    addresses = captured.request_ids.data_ptr(), captured.key_counts.data_ptr()
    builder.build(0, buffers.fill([7]))  # an eager step in between, whose padding must not stay
    for lengths in ([63, 3, 127], [64, 4, 128], [65, 5, 129], [8, 9, 10, 11]):
        batch = buffers.fill(lengths)
        builder.update_draft_decode_metadata(captured)
        assert keys_seen(captured) == keys_seen(eager.build(0, batch))
        assert keys_seen(captured) == expected_keys(lengths, 1, rank)
    assert (captured.request_ids.data_ptr(), captured.key_counts.data_ptr()) == addresses
