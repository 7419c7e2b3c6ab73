"""What an engine needs beyond right answers: graphs, tracing, large sizes and bounded memory."""

import gc

import pytest
import torch

from shared_ops import (
    indexer_scores,
    indexer_topk,
    quantize_index_queries,
    topk_positions,
    write_index_cache,
)
from shared_ops.indexer import portable
from shared_ops.models.sparse.layer import selection_scratch_bytes
from tests.shared_ops.indexer.batches import each_scorer, make_batch
from tests.support.memory import scratch_bytes
from tests.support.tensors import capture_graph, no_host_sync, relative_error


def layer(q, k, slots, batch, backend=None):
    write_index_cache(k, batch.cache, slots, backend=backend)
    queries = quantize_index_queries(q, batch.weights, backend=backend)
    return indexer_topk(*queries, *batch[2:], 8, max_keys=64, as_slots=True, backend=backend)


def layer_inputs(device):
    batch = make_batch([(5, 40)], device)
    q, k = torch.randn(5, 4, 128, device=device), torch.randn(5, 128, device=device) * 9
    return q, k, torch.tensor(batch.slots(4)[-5:], device=device), batch


@pytest.mark.gpu
def test_each_of_a_models_layers_uses_its_own_tensors(device):
    for q, k, slots, batch in [layer_inputs(device) for _ in range(4)]:
        copy = batch._replace(cache=batch.cache.clone())
        assert torch.equal(layer(q, k, slots, batch), layer(q, k, slots, copy, "reference"))
        assert torch.equal(copy.cache, batch.cache)


@pytest.mark.slow
def test_a_whole_layer_traces_without_a_graph_break(device):
    q, k, slots, batch = layer_inputs(device)
    copy = batch._replace(cache=batch.cache.clone())
    traced = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(traced(q, k, slots, copy), layer(q, k, slots, batch))
    assert torch.equal(copy.cache, batch.cache)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "page_size", "backend"),
    [(64, 64, None), (32, 64, None), (64, 64, "triton"), (64, 1, None)],
)
def test_a_mixed_batch_at_serving_size(device, heads, page_size, backend):
    requests = [(1, 70_000), (301, 40_000), (1, 5), (130, 2100), (1, 9000)]
    batch = make_batch(requests, device, heads=heads, page_size=page_size)
    scores = indexer_scores(*batch, max_keys=70_000, backend=backend)
    expected = indexer_scores(*batch, max_keys=70_000, backend="reference")
    assert torch.equal(scores.isfinite(), expected.isfinite())
    assert relative_error(scores[scores.isfinite()], expected[scores.isfinite()]) < 1e-3
    best = topk_positions(scores, batch.key_counts, 2048, backend="reference")
    assert torch.equal(indexer_topk(*batch, 2048, max_keys=70_000, backend=backend), best)


@pytest.mark.gpu
def test_a_graph_captured_on_short_requests_serves_long_ones(device):
    batch = make_batch([(1, 70_000), (1, 3000), (1, 40_000), (1, 9)], device, heads=64)
    real_counts = batch.key_counts.clone()
    batch.key_counts.fill_(1)
    graph, picked = capture_graph(lambda: indexer_topk(*batch, 2048, max_keys=163_840))
    batch.key_counts.copy_(real_counts)
    graph.replay()  # the next must not see what this leaves in the scratch memory
    batch.request_ids[3] = -1
    picked.fill_(-7)
    graph.replay()
    with no_host_sync():
        eager = indexer_topk(*batch, 2048, max_keys=70_000)
    assert torch.equal(picked, eager)
    assert (picked >= 0).sum(1).tolist() == [2048, 2048, 2048, 0]


@pytest.mark.gpu
def test_scratch_memory_stays_under_512_mb_at_a_million_keys(device):
    batch = make_batch([(1024, 8192)], device, heads=64)
    batch = batch._replace(block_table=batch.block_table.repeat(1, 128))
    batch.key_counts.add_((1 << 20) - 8192)
    out = torch.empty(1024, 2048, dtype=torch.int32, device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    indexer_topk(*batch, 2048, max_keys=1 << 20, out=out)
    assert torch.cuda.max_memory_allocated() - before < 512e6
    last = batch.of_tokens([-1])
    scores = indexer_scores(*last, max_keys=1 << 20)
    assert torch.equal(out[-1:], topk_positions(scores, last.key_counts, 2048, backend="reference"))


@each_scorer
@pytest.mark.xdist_group("gigabytes")
def test_pages_and_queries_past_two_gigabytes(device, backend):
    """Far strides, so that on a CPU the memory between is never touched."""

    def spread(tensor):
        room = torch.empty(len(tensor) << 30, dtype=tensor.dtype, device=device)
        far = room.as_strided(tensor.shape, (1 << 30, *tensor.stride()[1:]))
        return far.copy_(tensor)

    near = make_batch([(4, 128)], device)
    near.block_table[0] = torch.tensor([2, 1])
    far = near._replace(cache=spread(near.cache), q=spread(near.q))
    k, slots = torch.randn(128, 128, device=device), torch.arange(64, 192, device=device)
    write_index_cache(k, near.cache, slots, backend="reference")
    write_index_cache(k, far.cache, slots, backend="triton")
    assert torch.equal(far.cache, near.cache)
    scores = (indexer_scores(*batch, max_keys=128, backend=backend) for batch in (near, far))
    assert torch.equal(*scores)


@pytest.mark.parametrize(("max_keys", "topk"), [(64, 8), (32_832, 2048)])
def test_engines_reserve_the_scratch_memory_that_it_takes(device, max_keys, topk):
    batch = make_batch([(3, 64)], device)
    batch = batch._replace(block_table=batch.block_table[:, :1].repeat(1, max_keys // 64))

    def select():
        picked = indexer_topk(*batch, topk, max_keys=max_keys, backend="triton")
        gc.collect()  # the interpreter keeps a launch's arguments in a cycle
        return picked

    assert 3 * 4 * max_keys < scratch_bytes(select)[0] <= selection_scratch_bytes(3, max_keys)


@pytest.mark.parametrize(("tokens", "max_keys"), [(12_288, 8192), (4096, 1024)])
def test_the_picked_scores_fit_in_that_memory_too(device, tokens, max_keys, monkeypatch):
    """Only the host allocates, and the interpreter would take hours over the kernels."""
    monkeypatch.setattr(portable, "_score", lambda *_: None)
    monkeypatch.setattr(portable, "_select", lambda *arguments: arguments[-1].zero_())
    batch = make_batch([(1, 64)], device).of_tokens([0] * tokens)
    batch = batch._replace(block_table=batch.block_table[:, :1].repeat(1, max_keys // 64))
    scores = torch.empty(tokens, 2048, device=device)
    peak, _ = scratch_bytes(
        lambda: indexer_topk(*batch, 2048, max_keys=max_keys, scores=scores, backend="triton")
    )
    assert peak <= min(512e6, selection_scratch_bytes(tokens, max_keys))
