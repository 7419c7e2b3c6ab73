"""The kernels compile for every supported GPU, within its shared memory, and only once."""

import pytest
import torch

from shared_ops import positions_to_slots, sparse_mla_attention, write_mla_cache
from tests.shared_ops.sparse_mla.problems import problem
from tests.support.ahead_of_time import (
    GPUS,
    TRITON_RELEASES,
    assert_fit,
    compile_launches,
    path_of_triton,
)

pytestmark = pytest.mark.slow

FORMATS = ("plain", "fp8_ds_mla")


def launch_attention(backend, head_counts, width=576):
    for kv_format in FORMATS:
        for heads in head_counts:
            call = problem("cpu", heads=heads, width=width, kv_format=kv_format, gap=16)
            call["topk_length"] = torch.ones(2, dtype=torch.int32)
            sparse_mla_attention(**call, attn_sink=torch.ones(heads), backend=backend)


def launch_cache_operators(tokens, kv_format):
    kv, rows = problem("cpu", kv_format=kv_format)["kv"], torch.zeros(tokens, 576).bfloat16()
    slots, table = torch.arange(tokens), torch.zeros(tokens, tokens, dtype=torch.int32)
    write_mla_cache(rows[:, :512], rows[:, 512:], kv, slots, kv_format=kv_format, backend="triton")
    positions_to_slots(table.new_zeros(tokens, 64), table, slots, 16, backend="triton")


def launch_every_portable_tiling():
    launch_attention("triton", [16, 128])
    for kv_format in FORMATS:
        launch_cache_operators(2, kv_format)


def launch_every_hopper_tiling():
    launch_attention("hopper", [8, 16, 32, 64])
    launch_attention("hopper", [16, 64], width=512)


def launch_batches(backend, token_counts):
    for tokens in token_counts:
        sparse_mla_attention(**problem("cpu", tokens, 16, 512), backend=backend)
        launch_cache_operators(tokens, "plain")


@pytest.mark.parametrize("arch", GPUS)
def test_portable_kernels_fit(arch):
    assert_fit(compile_launches(launch_every_portable_tiling, arch), arch)


@pytest.mark.parametrize("release", TRITON_RELEASES)
def test_hopper_kernels_fit(release):
    launches = compile_launches(launch_every_hopper_tiling, 90, triton_path=path_of_triton(release))
    assert {"sparse_mla_few_heads", "sparse_mla_many_heads"} <= {
        launch.kernel for launch in launches
    }
    assert_fit(launches, 90)


@pytest.mark.parametrize("backend", ["triton", "hopper"])
def test_new_token_counts_compile_nothing(backend):
    warm_up, later = (
        {launch.binary for launch in compile_launches(launch_batches, 90, backend, token_counts)}
        for token_counts in ([2048], [1, 3, 16, 17, 135, 600])
    )
    assert later == warm_up
