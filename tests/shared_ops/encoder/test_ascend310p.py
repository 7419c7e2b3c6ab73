"""What the 310P is asked to do, on a stand-in that refuses whatever the chip would."""

import logging
import sys
from types import SimpleNamespace

import pytest
import torch

from shared_ops import encoder_attention
from shared_ops.encoder import ascend310p
from shared_ops.encoder.ascend_device import is_ascend_310p
from shared_ops.encoder.backends import ENCODER_ATTENTION
from shared_ops.runtime.log import warn_once
from tests.shared_ops.encoder.problems import assert_attends, random_qkv
from tests.support.attention import offsets
from tests.support.npu_stand_in import PROMPT, UNPAD, UNPAD_V2, ChipRefusal, HostReads, StandIn


def attend(*args, **options):
    return encoder_attention(*args, **options, backend="ascend310p")


def operators(npu):
    return [call.operator for call in npu.calls]


@pytest.mark.parametrize(
    ("d", "by_default", "to_16"),
    [(40, 48, 48), (64, 64, 64), (65, 128, 80), (80, 128, 80), (127, 128, 128), (136, 144, 144)],
)
def test_head_size_is_padded_and_the_scale_is_not(npu, monkeypatch, d, by_default, to_16):
    qkv = random_qkv(8, 2, d)
    assert_attends(attend(*qkv, offsets([3, 5])), *qkv, [3, 5])
    monkeypatch.setenv("TWINHULL_ASCEND_PADDING", "16")
    assert_attends(attend(*qkv, offsets([3, 5])), *qkv, [3, 5])
    assert [call.kwargs["query"].shape[-1] for call in npu.calls] == [by_default, to_16]
    assert {call.kwargs["scale_value"] for call in npu.calls} == {d**-0.5}


def test_one_batched_image_with_heads_of_72(npu):
    qkv = [x[None] for x in random_qkv(16, 16, 72)]
    assert_attends(attend(*qkv), *qkv, [16])
    assert [call.kwargs["query"].shape for call in npu.calls] == [(16, 16, 128)]


def test_all_segments_go_in_one_call_without_the_empty_ones(npu):
    lengths = [0, 3, 0, 5, 1, 0]
    qkv = random_qkv(12, 4, 80, kv_heads=2)
    assert_attends(attend(*qkv, offsets(lengths)), *qkv, lengths)
    (call,) = npu.calls
    assert call.kwargs["seq_len"].tolist() == [3, 5, 1]
    assert call.kwargs["key"].shape[1] == call.kwargs["num_kv_heads"] == 2


@pytest.mark.parametrize(("segments", "calls"), [(2000, [2000]), (2001, [2000, 1])])
def test_calls_are_split_at_2000_segments(npu, segments, calls):
    lengths = [0] + [2] * segments
    qkv = random_qkv(sum(lengths), 1, 16)
    assert_attends(attend(*qkv, offsets(lengths)), *qkv, lengths)
    assert [len(call.kwargs["seq_len"]) for call in npu.calls] == calls


def test_cross_attention_goes_to_prompt_attention_in_batches_of_128(npu):
    qkv = [x.unflatten(0, (130, -1)) for x in random_qkv(260, 2, 16, kv_heads=1, keys=390)]
    assert_attends(attend(*qkv), *qkv, [2] * 130, [3] * 130)
    assert [(call.operator, len(call.args[0])) for call in npu.calls] == [
        (PROMPT, 128),
        (PROMPT, 2),
    ]


def test_a_torch_npu_without_unpad_gets_a_call_for_each_run_of_equal_segments(npu):
    delattr(npu, UNPAD)
    lengths = [4, 4, 0, 7]
    qkv = random_qkv(17, 4, 72, kv_heads=2)
    assert_attends(attend(*qkv, offsets(lengths)), *qkv, lengths)
    assert operators(npu) == [PROMPT, PROMPT]


def test_the_approximate_exponential_is_opt_in(npu, monkeypatch):
    problem = (*random_qkv(8, 2, 16), offsets([8]))
    attend(*problem)
    monkeypatch.setenv("TWINHULL_ASCEND_EXPONENTIAL", "approximate")
    attend(*problem)
    assert operators(npu) == [UNPAD, UNPAD_V2]
    assert npu.calls[1].kwargs["kernel_type"] == 2
    delattr(npu, UNPAD_V2)
    with pytest.raises(ValueError, match="which this torch_npu lacks"):
        attend(*problem)


@pytest.mark.parametrize("variable", ["TWINHULL_ASCEND_PADDING", "TWINHULL_ASCEND_EXPONENTIAL"])
def test_a_mistyped_setting_is_refused(npu, monkeypatch, variable):
    monkeypatch.setenv(variable, "yes")
    with pytest.raises(ValueError, match=f"{variable} must be one of"):
        attend(*random_qkv(8, 2, 16), offsets([8]))
    assert not npu.calls


def test_converting_to_float16_warns_once(npu, caplog):
    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "twinhull"):
        attend(*random_qkv(8, 2, 16), offsets([8]))
        assert not caplog.records
        for dtype in (torch.bfloat16, torch.float32, torch.bfloat16):
            assert attend(*random_qkv(8, 2, 16, dtype=dtype), offsets([8])).dtype == dtype
    assert caplog.text.count("float16 only") == 1


class OnTheChip(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_offsets_reach_the_host_once_for_each_tensor(npu, mode):
    qkv = random_qkv(8, 2, 80)
    with mode():
        windows, image = (offsets(x).as_subclass(OnTheChip) for x in ([4, 4], [8]))
        with HostReads() as host:
            results = [attend(*qkv, x) for x in (windows, image) * 3]
    assert host.reads == ["tolist", "tolist"]
    assert operators(npu) == [UNPAD] * 6
    for out, lengths in zip(results, ([4, 4], [8]) * 3, strict=True):
        assert_attends(out, *qkv, lengths)


def test_offsets_refilled_on_the_chip_are_read_again_and_freed_ones_forgotten(npu):
    qkv = random_qkv(8, 2, 16)
    cu_seqlens = offsets([4, 4]).as_subclass(OnTheChip)
    attend(*qkv, cu_seqlens)
    cu_seqlens[1] = 1
    assert_attends(attend(*qkv, cu_seqlens), *qkv, [1, 7])
    remembered = len(ascend310p._host_offsets)
    del cu_seqlens
    assert len(ascend310p._host_offsets) == remembered - 1


@pytest.mark.parametrize(
    ("heads", "key_lengths", "message"),
    [(257, [2, 2], "q has 257 heads"), (1, [2, 65536], "k has a segment of 65536 tokens")],
)
def test_what_the_chip_cannot_take_is_refused_before_any_call(npu, heads, key_lengths, message):
    qkv = random_qkv(2, heads, 16, keys=sum(key_lengths))
    with pytest.raises(ValueError, match=message):
        attend(*qkv, offsets([1, 1]), cu_seqlens_k=offsets(key_lengths))
    assert not npu.calls


@pytest.mark.parametrize(
    ("soc", "expected"), [(200, True), (205, True), (220, False), (240, False)]
)
def test_the_chip_is_told_by_its_version(monkeypatch, soc, expected):
    monkeypatch.setitem(sys.modules, "torch_npu", StandIn(soc_version=soc))
    assert is_ascend_310p() is expected


@pytest.mark.parametrize(("name", "expected"), [("Ascend310P3", True), ("Ascend310B1", False)])
def test_or_else_by_its_name(npu, name, expected):
    npu.npu = SimpleNamespace(get_device_name=lambda: name)
    assert is_ascend_310p() is expected


def test_without_torch_npu_the_backend_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert not is_ascend_310p()
    with pytest.raises(ValueError, match="torch_npu cannot be imported"):
        ENCODER_ATTENTION.choose("ascend310p", torch.device("cpu"), torch.float16)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"query": torch.zeros(8, 2, 16)}, "float16 only"),
        (dict.fromkeys(("query", "key", "value", "out"), torch.zeros(8, 2, 72).half()), "size 72"),
        ({"seq_len": torch.tensor([8, 0], dtype=torch.int32)}, "empty segment"),
        ({"seq_len": torch.tensor([4, 8], dtype=torch.int32)}, "sum to T"),
        ({"seq_len": torch.tensor([8])}, "CPU int32"),
        ({"num_kv_heads": 1}, "head counts"),
    ],
)
def test_the_stand_in_is_strict(npu, change, rule):
    attend(*random_qkv(8, 2, 16), offsets([8]))
    with pytest.raises(ChipRefusal, match=rule):
        getattr(npu, UNPAD)(**npu.calls[0].kwargs | change)
