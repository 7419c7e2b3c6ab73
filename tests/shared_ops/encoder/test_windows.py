"""Windows and sinks (sglang#37983), against float64."""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from shared_ops import encoder_attention
from shared_ops.encoder import reference
from tests.shared_ops.encoder.problems import assert_attends, check_packed, random_qkv
from tests.support.attention import offsets

those_that_take_them = pytest.mark.parametrize(
    "backend", ["hopper", "triton", "reference"], indirect=True
)


@those_that_take_them
def test_by_hand(backend):
    """Equal logits give the mean of the values seen, and a sink of 0 counts as one more key."""
    q = k = torch.zeros(1, 4, 1, 8, device=backend.device).half()
    v = torch.tensor([6.0, 12, 24, 48], device=backend.device)[:, None, None] + q

    def attend(queries=4, **options):
        return backend.attend(q[:, :queries], k, v.half(), **options)[0, :, 0, 0].tolist()

    assert attend(window=(1, 0)) == [6, 9, 18, 36]
    assert attend(window=(0, -1)) == [22.5, 28, 36, 48]
    assert attend(2, window=(0, 0)) == [24, 48]
    assert attend(window=(0, 0), sinks=torch.zeros(1, device=backend.device)) == [3, 6, 12, 24]
    assert attend(sinks=torch.full((1,), math.log(2), device=backend.device)) == [15] * 4


@those_that_take_them
@pytest.mark.parametrize(
    "window", [(0, 0), (64, 64), (3, 70), (-1, 0), (5, -1), (2**40, 2**31)], ids=str
)
def test_a_window_with_sinks(backend, window):
    qkv = random_qkv(340, 2, 72, backend.device, kv_heads=1)
    sinks = torch.tensor([2.0, -1], device=backend.device)
    check_packed(backend, qkv, [300, 0, 1, 30], window=window, sinks=sinks)


@those_that_take_them
@pytest.mark.parametrize("max_seqlen", [1, 1000])
def test_sinks_of_any_size(backend, max_seqlen):
    qkv = random_qkv(150, 4, 72, backend.device, kv_heads=2)
    sinks = torch.tensor([-torch.inf, 0, -1e4, 0, 4, 0, 1e4, 0], device=backend.device)[::2]
    check_packed(backend, qkv, [140, 10], sinks=sinks, max_seqlen=max_seqlen)


@those_that_take_them
def test_a_windowed_batch(backend):
    packed = random_qkv(2 * 150, 1, 128, backend.device, torch.bfloat16, keys=2 * 70)
    qkv = [x.unflatten(0, (2, -1)) for x in packed]
    out = backend.attend(*qkv, window=(9, 2))
    assert_attends(out, *qkv, [150] * 2, [70] * 2, window=(9, 2))
    assert not out[:, :78].any()  # these queries' windows end before the first key


@those_that_take_them
def test_tiles_outside_the_window_are_never_read(backend):
    """A masked value would still spread its NaN through the product."""
    q, k, v = (x[None] for x in random_qkv(700, 1, 72, backend.device))
    clean = backend.attend(q, k, v, window=(8, 8))
    k[:, :100] = v[:, :100] = k[:, 600:] = v[:, 600:] = torch.nan
    assert torch.equal(backend.attend(q, k, v, window=(8, 8))[:, 256:512], clean[:, 256:512])


lengths = st.sampled_from([0, 1, 2, 63, 64, 65, 129, 270])
sides = st.sampled_from([-1, 0, 1, 31, 63, 64, 65, 200])


@pytest.mark.slow
@those_that_take_them
@given(
    segments=st.lists(st.tuples(lengths, lengths), min_size=1, max_size=2),
    window=st.tuples(sides, sides),
    dtype=st.sampled_from([torch.float16, torch.float32]),
)
def test_random_windows_over_other_keys(backend, segments, window, dtype):
    assume(not backend.refusal(dtype))
    queries, keys = map(list, zip(*segments, strict=True))
    qkv = random_qkv(sum(queries) + 3, 1, 16, backend.device, dtype, keys=sum(keys) + 3)
    check_packed(backend, qkv, queries, keys, window=window)


def test_the_references_work_grows_linearly():
    def flops(length):
        with FlopCounterMode(display=False) as counter:
            encoder_attention(*(x[None] for x in random_qkv(length, 1, 8)), window=(16, 16))
        return counter.get_total_flops()

    assert 9 < flops(10_240) / flops(1024) < 11


def test_the_references_pieces_keep_their_heads_sinks(monkeypatch):
    monkeypatch.setattr(reference, "MAX_VALUES", 1 << 10)
    qkv, options = random_qkv(50, 6, 8, kv_heads=3), {"window": (7, 2), "sinks": torch.randn(6) * 3}
    assert_attends(encoder_attention(*qkv, offsets([50]), **options), *qkv, [50], **options)


@pytest.mark.parametrize(("name", "value"), [("window", (4, 4)), ("sinks", torch.zeros(2))])
def test_the_310p_refuses_by_name(npu, name, value):
    with pytest.raises(ValueError, match=f"'ascend310p' cannot run .* take no {name}"):
        encoder_attention(
            *random_qkv(8, 2, 16), offsets([8]), backend="ascend310p", **{name: value}
        )
    assert not npu.calls


def test_an_unbounded_window_is_none(npu):
    qkv = random_qkv(8, 2, 16)
    out = encoder_attention(*qkv, offsets([8]), window=(-1, -1), backend="ascend310p")
    assert_attends(out, *qkv, [8])
