"""FlashMLA's interface: its layouts, its tolerances for inputs like its tests', and refusals."""

import math

import pytest
import torch

from shared_ops import flash_mla, write_mla_cache
from shared_ops.runtime.devices import gluon_refusal
from tests.shared_ops.sparse_mla.problems import BF16, exact
from tests.support.tensors import Guarded, capture_graph, no_host_sync

FORMATS = {576: ("fp8_ds_mla_pow2", 656), 512: ("fp8_dsv4", 584)}
METADATA, _ = flash_mla.get_mla_metadata()


@pytest.fixture(params=["reference", "triton", "hopper"])
def backend(request, device):
    if request.param == "hopper" and (reason := gluon_refusal(device)):
        pytest.skip(reason)
    return request.param


def assert_within(actual, expected, absolute, relative, cosine=math.inf):
    finite = expected.isfinite()
    assert torch.equal(actual[~finite].double(), expected[~finite].double())
    actual, expected = actual[finite].double(), expected[finite].double()
    errors = (actual - expected).abs()
    assert (errors < (relative * expected.abs()).clamp_min(absolute)).all()
    assert (
        errors.square().sum() / (actual.square() + expected.square()).sum().clamp_min(1e-30)
        < cosine
    )


def sinks(heads, device):
    return torch.tensor([0.5, -math.inf, math.inf, -1], device=device).repeat(heads // 4)


def selection(device, width, page_size, shape):
    """Padded pages with NaN in all that is not named, slots of this shape, and lengths."""
    (kv_format, row_size), pages = FORMATS[width], 2 + 100 // page_size
    padding = -page_size * row_size % 576 if width == 512 else row_size
    cache = Guarded((pages, page_size, row_size), torch.uint8, device, padding).tensor
    slots = torch.randint(pages * page_size, shape, dtype=torch.int32, device=device)
    slots[..., 1::7] = -1
    slots[-1, -1] = -1
    lengths = torch.randint(shape[2] // 2, shape[2] + 1, shape[:1], device=device).int()
    named = slots.where(torch.arange(shape[2], device=device) < lengths[:, None, None], -1).unique()
    rows = torch.randn(len(named), width, dtype=BF16, device=device) / 10
    parts = rows[:, :512], rows[:, 512:]
    write_mla_cache(*parts, cache, named, kv_format=kv_format, backend="reference")
    return cache[:, :, None].view(torch.float8_e4m3fn), slots, lengths


def decode_call(device, width, page_size, extra_page_size=None, queries=(1, 2), heads=4, topk=24):
    q = torch.randn(*queries, heads + 1, width, dtype=BF16, device=device).clamp(-1, 1)[:, :, 1:]
    call = {
        "q": q, "k_cache": None, "block_table": None, "cache_seqlens": None, "head_dim_v": 512,
        "tile_scheduler_metadata": METADATA, "num_splits": None, "softmax_scale": None,
        "causal": False, "is_fp8_kvcache": True, "indices": None, "attn_sink": sinks(heads, device),
        "extra_k_cache": None, "extra_indices_in_kvcache": None,
        "topk_length": None, "extra_topk_length": None,
    }  # fmt: skip
    shape = (*queries, topk)
    first = selection(device, width, page_size, shape)
    call["k_cache"], call["indices"], call["topk_length"] = first
    if extra_page_size:
        second = selection(device, width, extra_page_size, shape)
        call["extra_k_cache"], call["extra_indices_in_kvcache"], call["extra_topk_length"] = second
    return call


def assert_decoded(result, call):
    (out, lse), q = result, call["q"]
    assert (out.dtype, lse.dtype) == (BF16, torch.float32)
    width, operands = q.shape[3], {}
    for request in range(len(q)):
        for prefix, indices in (("", "indices"), ("extra_", "extra_indices_in_kvcache")):
            if call[indices] is not None:
                length = call[f"{prefix}topk_length"][request]
                operands[f"{prefix}kv"] = call[f"{prefix}k_cache"][:, :, 0].view(torch.uint8)
                operands[f"{prefix}indices"] = call[indices][request, :, :length]
        scale, kv_format = call["softmax_scale"] or width**-0.5, FORMATS[width][0]
        expected, _, expected_lse = exact(
            q[request], **operands, sm_scale=scale, attn_sink=call["attn_sink"], kv_format=kv_format
        )
        assert_within(out[request], expected.to(BF16), 1e-3, 2.01 / 128, 5e-6)
        assert_within(lse[request], expected_lse.T, 1e-6, 8.01 / 65536)


@pytest.mark.parametrize(
    ("width", "page_size", "extra_page_size"),
    [(576, 61, None), (512, 53, None), (512, 256, 2), (512, 69, 576), (512, 64, 61)],
)
def test_decode(device, backend, width, page_size, extra_page_size):
    call = decode_call(device, width, page_size, extra_page_size)
    assert_decoded(flash_mla.flash_mla_with_kvcache(*call.values(), backend=backend), call)


@pytest.mark.parametrize("queries", [(3, 2), (3, 1), (1, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_requests_queries_share_its_lengths_and_out_is_filled(device, queries, dtype):
    call = decode_call(device, 512, 64, 2, queries) | {"softmax_scale": 0.03}
    call["k_cache"] = call["k_cache"].view(dtype)
    call["topk_length"][0] = 0
    out = Guarded((queries[0] * queries[1], 4, 512), BF16, device, gap=16)
    target = out.tensor.unflatten(0, queries)
    result = flash_mla.flash_mla_with_kvcache(**call, out=target, enable_batch_invariant=True)
    assert result[0] is target
    out.assert_intact()
    assert_decoded(result, call)


@pytest.mark.parametrize("width", [576, 512])
def test_prefill(device, backend, width):
    q, kv = (torch.randn(n, h, width, dtype=BF16, device=device) / 10 for n, h in ((3, 4), (50, 1)))
    indices = torch.randint(-5, 60, (3, 1, 40), dtype=torch.int32, device=device)
    kv[7], indices[indices == 7] = math.nan, 2**31 - 1
    sink, lengths = sinks(4, device), torch.tensor([40, 0, 9], dtype=torch.int32, device=device)
    target = q.new_empty(3, 4, 512)
    out, *statistics = flash_mla.flash_mla_sparse_fwd(
        q, kv, indices, 0.5, 512, sink, lengths, target, backend=backend
    )
    assert out is target
    expected = exact(q, kv, indices, 0.5, 512, lengths, sink)
    assert_within(out, expected[0], 8e-4, 3.01 / 128, 7e-6)
    for actual, wanted in zip(statistics, expected[1:], strict=True):
        assert_within(actual, wanted, 1e-6, 2.01 / 65536)


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": None}, "without indices is dense attention"),
        ({"causal": True}, "causal must be False"),
        ({"is_fp8_kvcache": False}, "is_fp8_kvcache must be True"),
        ({"tile_scheduler_metadata": zeros(4, 8)}, "get_mla_metadata"),
        ({"num_splits": zeros(3)}, "num_splits must be None"),
        ({"q": zeros(2, 2, 4, 128, dtype=BF16)}, "q must be 576 or 512 wide"),
        ({"k_cache": zeros(2, 4, 1, 528)}, r"k_cache must have shape .*584\] \(fp8_dsv4"),
        ({"k_cache": zeros(2, 4, 2, 584)}, "k_cache must have shape"),
        ({"k_cache": zeros(2, 4, 2, 584)[:, :, :1]}, "k_cache must have contiguous pages"),
        ({"extra_k_cache": zeros(2, 4, 1, 512, dtype=BF16)}, "extra_k_cache must be torch.float8"),
        ({"extra_k_cache": None}, "extra_k_cache must be a tensor"),
        ({"extra_indices_in_kvcache": None}, "extra_indices_in_kvcache must be a tensor"),
        ({"indices": zeros(4, 1, 8, dtype=torch.int32)}, r"indices must have shape \[2, 2,"),
        ({"topk_length": zeros(4, dtype=torch.int32)}, r"topk_length must have shape \[2\]"),
        ({"out": zeros(2, 3, 4, 512, dtype=BF16)[:, :2]}, "out's queries must be evenly spaced"),
    ],
)
def test_a_bad_decode_call_is_named(change, message):
    call = (
        decode_call("cpu", 512, 64, 2, (2, 2)) | {"out": zeros(2, 2, 4, 512, dtype=BF16)} | change
    )
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        flash_mla.flash_mla_with_kvcache(**call)
    assert not call["out"].any()


def test_prefill_refuses_several_heads_of_rows():
    q, kv = zeros(1, 4, 512, dtype=BF16), zeros(8, 2, 512, dtype=BF16)
    with pytest.raises(ValueError, match=r"kv must have shape \[rows, 1, d\]"):
        flash_mla.flash_mla_sparse_fwd(q, kv, zeros(1, 1, 4, dtype=torch.int32), 1.0)


@pytest.mark.parametrize("packing", ["", "qkvpacked_", "kvpacked_"])
def test_dense_prefill_is_refused_by_name(packing):
    name = f"flash_attn_varlen_{packing}func"
    with pytest.raises(NotImplementedError, match=f"{name} is dense attention"):
        getattr(flash_mla, name)(zeros(1))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("batch", [2, 150], ids=["split", "unsplit"])
def test_v4_decode_replays_in_a_cuda_graph(device, heads, batch):
    call = decode_call(device, 512, 64, 2, (batch, 2), heads, 576)
    graph, result = capture_graph(lambda: flash_mla.flash_mla_with_kvcache(**call))
    with no_host_sync():
        for _ in range(3):  # the last repeats a recorded call
            eager = flash_mla.flash_mla_with_kvcache(**call)
    assert_decoded(eager, call)
    call["q"].uniform_(-1, 1)
    call["extra_topk_length"] //= 2
    graph.replay()
    assert_decoded(result, call)
