import pytest
import torch

from shared_ops import indexer_topk, prepare_index_inputs, quantize_index_queries, write_index_cache
from tests.support.ahead_of_time import (
    TRITON_RELEASES,
    UNLIKE_GPUS,
    assert_fit,
    cases,
    compile_launches,
    path_of_triton,
)

pytestmark = pytest.mark.slow


def run_layer(tokens, keys, heads=64, page_size=64, backend="triton"):
    cache = torch.empty(3, page_size, 132, dtype=torch.uint8)
    indices = torch.zeros(tokens, dtype=torch.int32)
    q = torch.empty(tokens, heads, 128, dtype=torch.bfloat16)
    write_index_cache(q[:, 0], cache, indices, backend="triton")
    queries = quantize_index_queries(q, torch.empty(tokens, heads), backend="triton")
    rope, norm = torch.empty(keys, 64).chunk(2, 1), torch.empty(2, 128).unbind()
    steps = {"norm_eps": 1e-6, "interleaved": False, "hadamard": True, "backend": "triton"}
    prepare_index_inputs(q, q[:, 0], queries[1], indices, rope, norm, cache, indices, **steps)
    table = torch.empty(tokens, -(-keys // page_size), dtype=torch.int32)
    indexer_topk(*queries, cache, table, indices, indices, 2048, max_keys=keys, backend=backend)


def serve_growing_batches(backend="triton"):
    for tokens, keys in [(1, 1), (3, 64), (16, 5000), (17, 163_840), (700, 163_840)]:
        run_layer(tokens, keys, backend=backend)


def serve_fewer_heads():
    run_layer(4, 64, heads=32, backend="hopper")


def serve_other_models():
    run_layer(4, 64, heads=32)
    run_layer(4, 64, heads=128)


@pytest.mark.parametrize("arch", cases(UNLIKE_GPUS))
def test_five_kernels_serve_every_batch_and_fit_the_gpu(arch):
    launches = compile_launches(serve_growing_batches, arch)
    assert_fit(launches, arch)
    kernels = [launch.kernel for launch in launches]
    assert kernels.count("topk_kernel") == kernels.count("indexer_scores_kernel") > 0
    assert len({launch.binary for launch in launches}) == 5


@pytest.mark.parametrize("arch", cases([86, 100, 121]))
def test_other_head_counts_fit_the_tightest_gpus(arch):
    assert_fit(compile_launches(serve_other_models, arch), arch)


@pytest.mark.parametrize("release", cases(TRITON_RELEASES))
def test_the_hopper_backend_compiles_under_each_triton(release):
    path = path_of_triton(release)
    launches = compile_launches(serve_growing_batches, 90, "hopper", triton_path=path)
    assert_fit(launches, 90)
    assert "hopper_scores_kernel" in {launch.kernel for launch in launches}
    assert len({launch.binary for launch in launches}) == 5
    assert_fit(compile_launches(serve_fewer_heads, 90, triton_path=path), 90)
