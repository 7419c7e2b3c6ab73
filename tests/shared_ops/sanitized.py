"""Small calls that reach every GPU kernel. The module's arguments are a workload and a backend.

A sanitizer also changes the warps' timing, so the pipelined kernels' results are checked.
"""

import sys
from functools import partial
from itertools import product
from unittest.mock import patch

import torch

from shared_ops import (
    apply_rope,
    encoder_attention,
    indexer_topk,
    pools_to_tokens,
    positions_to_slots,
    quantize_index_queries,
    read_mla_cache,
    topk_positions,
    write_index_cache,
    write_mla_cache,
)
from shared_ops.jet import fused_swiglu, project_token
from shared_ops.runtime.devices import gpu_of
from shared_ops.sparse_mla import tuning
from tests.shared_ops.encoder.problems import assert_attends, random_qkv
from tests.shared_ops.experts.problems import FORMATS, Experts
from tests.shared_ops.index_inputs import test_prepare
from tests.shared_ops.indexer.batches import make_batch
from tests.shared_ops.jet.problems import JET_2B, Core
from tests.shared_ops.jet.test_lone_token import assert_projected, projection
from tests.shared_ops.jet.test_mlp import assert_exact_to_rounding, operands
from tests.shared_ops.latent_inputs import problems as latent_inputs
from tests.shared_ops.layer_calls import CALLS
from tests.shared_ops.mhc import problems as mhc
from tests.shared_ops.pooling.problems import GLM, V4_RATIO_4, V4_RATIO_128, Requests
from tests.shared_ops.sparse_mla.problems import (
    check,
    neighbours,
    problem,
    share_with_a_union,
    sharing_any_batch,
    with_extra,
)
from tests.support.attention import offsets

GPU = torch.device("cuda", 0)


def check_in_one_program(call, backend):
    """As a long batch, whose tokens Hopper's kernel for many heads takes in turn."""
    with patch.multiple(
        tuning,
        MAX_WAVES_WITH_A_TAIL=-1,  # any batch then counts as long, and is not split
        hopper_programs=lambda jobs, tiling, capacity: min(jobs, 1 if tiling.jobs > 1 else jobs),
    ):
        check(call, backend)


def sparse_mla(kv_format, backend):
    for heads, batch_invariant in product((5, 24, 70), (False, True)):
        call = problem(GPU, 2, heads, 300, kv_format=kv_format)
        check(call, backend, batch_invariant)
    for heads in (5, 70):
        check_in_one_program(problem(GPU, 3, heads, 300, kv_format=kv_format), backend)
    rows, slots = call["q"][:, 0], torch.tensor([127, -1], device=GPU)
    write_mla_cache(rows[:, :512], rows[:, 512:], call["kv"], slots, kv_format=kv_format)
    table = torch.tensor([[3, 1, 0, 2]], dtype=torch.int32, device=GPU)
    positions_to_slots(call["indices"], table, torch.zeros_like(table[0, :2]), 16)


def sparse_mla_shared(backend):
    has_pairs = backend == "ampere" and tuning.ampere_grouping(gpu_of(GPU), 12)
    for heads in (5, 12) if has_pairs else (5,):
        call = neighbours(GPU, 17, heads, 150, invalid=0)
        call["indices"][9, :2] = call["indices"][8, 0]  # which leaves that group without a union
        with sharing_any_batch() as lengths:
            check(call, backend, gap=0)
        assert 0 < share_with_a_union(lengths) < 1


def sparse_mla_two_caches(backend):
    for kv_format, heads in product(("fp8_dsv4", "fp8_nope", "plain"), (5, 70)):
        call = problem(GPU, 2, heads, 130, width=512, kv_format=kv_format)
        for batch_invariant in (False, True):
            check(with_extra(call, 300, pages=64, page_size=2, gap=16), backend, batch_invariant)
        rows, slots = call["q"][:, 0], torch.tensor([127, -1], device=GPU)
        write_mla_cache(rows, None, call["kv"], slots, kv_format=kv_format)
        read_mla_cache(call["kv"], slots, rows, kv_format=kv_format)


def indexer(backend):
    test_prepare.assert_prepares(test_prepare.problem(GPU) | {"hadamard": True})
    batch = make_batch([(1, 34_000), (9, 700), (1, 5)], GPU, heads=64)
    k, q = torch.randn(2, 128, device=GPU), torch.randn(11, 64, 128, device=GPU)
    write_index_cache(k, batch.cache, torch.tensor([70, -1], device=GPU))
    queries = quantize_index_queries(q, batch.weights)
    indexer_topk(*queries, *batch[2:], 512, max_keys=34_000, as_slots=True, backend=backend)
    # At 32 heads, eight tokens share their keys, or else four.
    batch = make_batch([(8, 700), (4, 700), (1, 700)], GPU, heads=32)
    indexer_topk(*batch, 512, max_keys=700, backend=backend)
    # With a row for each multiprocessor, top-k holds two tiles of one.
    counts = torch.zeros(gpu_of(GPU).multiprocessors, dtype=torch.int32, device=GPU)
    counts[0] = 9000
    topk_positions(torch.randn(len(counts), 9000, device=GPU), counts, 512, backend="triton")


def encoder(backend):
    for lengths, head_size in (([64, 0, 17] * 3, 80), ([450, 3, 0, 130], 72), ([300], 128)):
        qkv = random_qkv(sum(lengths) + 5, 2, head_size, GPU, torch.bfloat16)
        out = encoder_attention(
            *qkv, offsets(lengths, GPU), max_seqlen=max(lengths), backend=backend
        )
        assert_attends(out, *qkv, lengths)
    options = {"window": (64, 64), "sinks": torch.zeros(2, device=GPU)}
    out = encoder_attention(*qkv, offsets(lengths, GPU), **options, backend=backend)
    assert_attends(out, *qkv, lengths, **options)


def jet(backend):
    sizes = JET_2B | {"heads": 2, "ages_first": True}
    for lengths in ([1], [1, 1, 1], [1, 70, 330]):
        layer = Core(lengths=lengths, slots=[2, -1, 0][: len(lengths)], **sizes, device=GPU)
        layer.check(layer.run(backend))
    call = projection(1040, 7, GPU, gated=True)
    assert_projected(project_token(**call, backend=backend), **call)
    if backend == "hopper":  # more tiles than blocks, and more steps than stages
        x, weight = operands(65, 133 * 128 + 8, 328, GPU)
        assert_exact_to_rounding(fused_swiglu(x, weight), x, weight)


def layer_steps(backend):
    for layout in (GLM, V4_RATIO_4 | {"page_size": 4, "rows": 4}, V4_RATIO_128):
        requests = Requests(GPU, [260, 5], **layout)
        requests.step(backend, (0, 0, 6), (1, 0, 3), padding=1)
        requests.step(backend, (1, 3, 5), (0, 6, 260))
    pools_to_tokens(**CALLS["pools_to_tokens"](GPU), backend=backend)
    call = latent_inputs.problem(GPU, 67, 3, 192, 32, torch.bfloat16, "fp8_ds_mla_pow2")
    latent_inputs.assert_prepares(call, backend)
    call = CALLS["apply_rope"](GPU)
    apply_rope(**call, backend=backend)
    apply_rope(**call | {"norm_eps": None}, inverse=True, out=call["x"], backend=backend)
    call = mhc.arguments(GPU, 35, 4, 1100, torch.bfloat16)
    mhc.check_sublayer(call, backend, out=call["streams"])
    mhc.check_head(mhc.arguments(GPU, head=True), backend)
    for weight_format, tokens in product(FORMATS, (3, 600)):
        experts = Experts(GPU, weight_format, hidden=352, inner=96)
        experts.check(experts.arguments(tokens), backend)


WORKLOADS = {
    "sparse_mla": partial(sparse_mla, "plain"),
    "sparse_mla_fp8": partial(sparse_mla, "fp8_ds_mla"),
    "sparse_mla_two_caches": sparse_mla_two_caches,
    "sparse_mla_shared": sparse_mla_shared,
    "indexer": indexer,
    "encoder": encoder,
    "jet": jet,
    "layer_steps": layer_steps,
}

if __name__ == "__main__":
    workload, backend = sys.argv[1:]
    WORKLOADS[workload](backend)
    torch.cuda.synchronize()
