"""A second cache under the same softmax."""

import math

import pytest
import torch

from shared_ops import sparse_mla_attention
from shared_ops.formats import FORMATS, FP8_DS_MLA, FP8_DSV4
from shared_ops.runtime import devices
from shared_ops.sparse_mla.backends import SPARSE_MLA_ATTENTION
from tests.shared_ops.sparse_mla.problems import (
    BF16,
    assert_matches,
    check,
    exact,
    problem,
    with_extra,
)
from tests.support.ahead_of_time import GPUS


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def two_caches(device, tokens=1, topk=20, extra_topk=24, kv_format="fp8_dsv4", width=512):
    call = problem(device, tokens, 3, topk, width=width, kv_format=kv_format)
    return with_extra(call, extra_topk, pages=20, page_size=2, gap=16)


@pytest.mark.parametrize(
    ("kv_format", "width"), [*((name, 512) for name in FORMATS), ("fp8_ds_mla", 576)]
)
def test_matches_float64(device, backend, kv_format, width):
    """One split holds the last columns of one cache and the first of the other."""
    call = two_caches(device, kv_format=kv_format, width=width)
    check(call | {"attn_sink": torch.tensor([4.0, -math.inf, math.inf], device=device)}, backend)


@pytest.mark.parametrize("batch_invariant", [False, True], ids=["split", "unsplit"])
def test_each_cache_has_its_own_lengths(device, backend, batch_invariant):
    call = two_caches(device, 5, kv_format="plain")
    call["topk_length"] = ints([0, 99, 0, -3, 17], device)
    call["extra_topk_length"] = ints([0, 0, 99, 5, 19], device)
    call["attn_sink"] = torch.randn(3, device=device)
    out, _, lse = check(call, backend, batch_invariant)
    assert not out[0].any()
    assert (lse[0] == math.inf).all()


@pytest.mark.parametrize("name", ["kv", "indices", "extra_kv", "extra_indices"])
def test_either_cache_may_be_empty(device, backend, name):
    call = two_caches(device, 1, 9, 9)
    call[name] = call[name][:0] if name.endswith("kv") else call[name][:, :0]
    out, _, _ = check(call, backend)
    assert out.any()


def test_logits_beyond_float32_in_the_second_cache_do_not_pass_for_no_rows(device, backend):
    kv = torch.full((1, 1, 512), -(2.0**50), dtype=BF16, device=device)
    out, _, _ = sparse_mla_attention(
        -kv, kv, ints([[-1]], device), 1.0,
        extra_kv=kv, extra_indices=ints([[0]], device), backend=backend,
    )  # fmt: skip
    assert torch.equal(out, kv) or out.isnan().all()


def test_traces_under_torch_compile(device):
    call = two_caches(device)
    compiled = torch.compile(sparse_mla_attention, fullgraph=True, backend="aot_eager")
    assert_matches(compiled(**call), exact(**call))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra_kv": None}, "extra_kv must be a tensor"),
        ({"extra_indices": None}, "extra_indices must be a tensor"),
        (
            {"extra_kv": None, "extra_indices": None, "extra_topk_length": ints([1], "cpu")},
            "extra_kv must be a tensor",
        ),
        ({"extra_kv": torch.zeros(2, 2, 512, dtype=BF16)}, "extra_kv must be torch.uint8"),
        ({"extra_kv": torch.zeros(2, 2, 656, dtype=torch.uint8)}, "extra_kv must have shape"),
        (
            {"extra_kv": torch.zeros(2, 4, 584, dtype=torch.uint8)[:, ::2]},
            "extra_kv must have contiguous pages",
        ),
        ({"extra_indices": ints([[0], [0]], "cpu")}, "extra_indices must have shape"),
        ({"extra_topk_length": torch.ones(1)}, "extra_topk_length must be torch.int32"),
    ],
)
def test_a_bad_second_cache_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_mla_attention(**two_caches(torch.device("cpu")) | change)


@pytest.mark.parametrize(
    ("traits", "expected"),
    [
        ({}, "ampere"),
        ({"alignment": 8}, "triton"),
        ({"kv_format": FP8_DS_MLA}, "ampere"),
        ({"kv_format": FP8_DS_MLA, "alignment": 8}, "triton"),
        ({"kv_format": FP8_DSV4}, "triton"),
    ],
)
def test_on_sm80_ampere_serves_aligned_rows_that_it_knows(monkeypatch, traits, expected):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(devices, "_probe", lambda device: GPUS[80])
    gpu = torch.device("cuda", 0)
    assert SPARSE_MLA_ATTENTION.choose(None, gpu, BF16, **traits).name == expected
    monkeypatch.setenv("TWINHULL_BACKEND", "triton")
    assert SPARSE_MLA_ATTENTION.choose(None, gpu, BF16, **traits).name == "triton"


def test_the_second_cache_must_be_aligned_too(device):
    call = with_extra(problem(device, width=512, kv_format="fp8_dsv4"), gap=2)
    with pytest.raises(ValueError, match="multiples of 4 bytes"):
        sparse_mla_attention(**call, backend="triton")
    check(call, None)


@pytest.mark.parametrize(("gap", "expected"), [(16, "hopper"), (8, "triton")])
def test_on_sm90_hopper_serves_pages_at_multiples_of_16(monkeypatch, gap, expected):
    """V4's rows of 584 bytes are not, but no address is made from that."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(devices, "_probe", lambda device: GPUS[90])
    monkeypatch.setattr(devices, "_runs_triton", lambda device: True)
    kv = problem("cpu", width=512, kv_format="fp8_dsv4", gap=gap)["kv"]
    traits = {"kv_format": FP8_DSV4, "alignment": FP8_DSV4.alignment_of(kv)}
    chosen = SPARSE_MLA_ATTENTION.choose(None, torch.device("cuda", 0), BF16, **traits)
    assert chosen.name == expected
