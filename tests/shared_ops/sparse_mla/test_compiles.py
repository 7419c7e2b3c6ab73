"""The kernels compile for every supported GPU, within its shared memory, and only once."""

import pytest
import torch

from shared_ops import positions_to_slots, read_mla_cache, sparse_mla_attention, write_mla_cache
from tests.shared_ops.sparse_mla.problems import problem, with_extra
from tests.support.ahead_of_time import (
    TRITON_RELEASES,
    UNLIKE_GPUS,
    assert_fit,
    cases,
    compile_launches,
    path_of_triton,
)

pytestmark = pytest.mark.slow

FORMATS = ("plain", "fp8_ds_mla")
RARE_AMPERE_TARGETS = ((86, "3.6"), (100, "3.8"), (121, "3.9"))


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
    read_mla_cache(kv, slots, rows, kv_format=kv_format, backend="triton")
    positions_to_slots(table.new_zeros(tokens, 64), table, slots, 16, backend="triton")


def launch_every_portable_tiling():
    launch_attention("triton", [16, 128])
    for kv_format in FORMATS:
        launch_cache_operators(2, kv_format)


def launch_two_caches(kv_format, heads, backend):
    call = problem("cpu", heads=heads, width=512, kv_format=kv_format, page_size=64, gap=16)
    call = with_extra(call, page_size=2, gap=16)
    call["topk_length"] = call["extra_topk_length"] = torch.ones(2, dtype=torch.int32)
    for tokens, columns in ((2, 24), (1, 1), (2, 16)):
        some = {key: call[key][:tokens] for key in call if key.endswith(("q", "length"))}
        some |= {key: call[key][:tokens, :columns] for key in ("indices", "extra_indices")}
        sparse_mla_attention(**call | some, attn_sink=torch.ones(heads), backend=backend)


def launch_rows_of_512():
    launch_two_caches("fp8_dsv4", 64, "triton")
    rows, slots = torch.zeros(2, 512).bfloat16(), torch.arange(2)
    for kv_format in ("fp8_dsv4", "fp8_nope", "fp8_ds_mla_pow2"):
        kv = problem("cpu", width=512, kv_format=kv_format)["kv"]
        write_mla_cache(rows, None, kv, slots, kv_format=kv_format, backend="triton")
    read_mla_cache(kv, slots, rows, kv_format=kv_format, backend="triton")


def launch_every_hopper_tiling():
    launch_attention("hopper", [8, 16, 32, 64])
    for kv_format, heads in (("plain", 16), ("fp8_dsv4", 32), ("fp8_dsv4", 64)):
        launch_two_caches(kv_format, heads, "hopper")


def launch_every_ampere_tiling():
    launch_attention("ampere", [128])
    for kv_format in ("plain", "fp8_nope"):
        launch_two_caches(kv_format, 16, "ampere")


def launch_sharing(backend, heads, token_counts):
    for tokens in token_counts:
        q, kv = torch.empty(tokens, heads, 576).bfloat16(), torch.empty(1, 64, 576).bfloat16()
        indices = torch.empty(tokens, 2048, dtype=torch.int32)
        sparse_mla_attention(q, kv, indices, 1.0, backend=backend)


def launch_batches(backend, token_counts):
    for tokens in token_counts:
        sparse_mla_attention(**problem("cpu", tokens, 16, 512), backend=backend)
        launch_cache_operators(tokens, "plain")


@pytest.mark.parametrize("arch", cases(UNLIKE_GPUS))
def test_portable_kernels_fit(arch):
    assert_fit(compile_launches(launch_every_portable_tiling, arch), arch)


@pytest.mark.parametrize(("arch", "release"), [(80, "3.6"), (86, "3.8"), (120, "3.9")])
def test_two_caches_fit_and_compile_once(arch, release):
    """Of the GPUs that share a tiling or a way to decode e4m3, those with the least memory."""
    launches = compile_launches(launch_rows_of_512, arch, triton_path=path_of_triton(release))
    assert_fit(launches, arch)
    assert len({x.binary for x in launches if x.kernel == "sparse_mla_portable"}) == 1


@pytest.mark.parametrize("release", cases(TRITON_RELEASES))
def test_hopper_kernels_fit(release):
    launches = compile_launches(launch_every_hopper_tiling, 90, triton_path=path_of_triton(release))
    assert {"sparse_mla_few_heads", "sparse_mla_many_heads"} <= {
        launch.kernel for launch in launches
    }
    assert_fit(launches, 90)


@pytest.mark.parametrize(
    ("arch", "release"),
    [(80, "3.8"), (89, "3.8")]
    + [pytest.param(*x, marks=pytest.mark.exhaustive) for x in RARE_AMPERE_TARGETS],
)
def test_ampere_kernels_fit(arch, release):
    path = path_of_triton(release)
    assert_fit(compile_launches(launch_every_ampere_tiling, arch, triton_path=path), arch)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("backend", "heads", "arch", "release"),
    [
        ("ampere", 8, 80, "3.6"),
        ("ampere", 16, 80, "3.6"),
        ("ampere", 8, 121, "3.9"),
        ("hopper", 8, 90, "3.9"),
    ],
)
def test_shared_gathers_fit_and_compile_at_the_first_call(backend, heads, arch, release):
    batches = [2, 4096, 20_001, 5]
    launches = compile_launches(
        launch_sharing, arch, backend, heads, batches, triton_path=path_of_triton(release)
    )
    assert_fit(launches, arch)
    unions = [i for i, launch in enumerate(launches) if launch.kernel == "sparse_mla_union"]
    first_call = launches[: unions[1]]
    assert {x.binary for x in launches} == {x.binary for x in first_call}


@pytest.mark.parametrize("backend", ["triton", "hopper"])
def test_new_token_counts_compile_nothing(backend):
    warm_up, later = (
        {launch.binary for launch in compile_launches(launch_batches, 90, backend, token_counts)}
        for token_counts in ([2048], [1, 3, 16, 17, 135, 600])
    )
    assert later == warm_up
