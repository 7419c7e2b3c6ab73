"""The contract of `encoder_attention`, on every backend."""

import math

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from shared_ops import encoder_attention
from shared_ops.encoder import reference
from shared_ops.encoder.backends import ENCODER_ATTENTION
from shared_ops.encoder.call import EncoderCall
from tests.shared_ops.encoder.problems import assert_attends, check_packed, random_qkv
from tests.support.attention import offsets
from tests.support.memory import scratch_bytes
from tests.support.tensors import Guarded

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def check_right_or_refused(backend, qkv, lengths):
    if reason := backend.refusal(qkv[0].dtype, head_size=qkv[0].shape[-1]):
        with pytest.raises(ValueError, match=reason):
            check_packed(backend, qkv, lengths)
    else:
        check_packed(backend, qkv, lengths)


@pytest.mark.parametrize("d", [1, 8, 20, 40, 64, 72, 80, 96, 104, 128, 136, 256])
def test_head_sizes(backend, d):
    check_right_or_refused(backend, random_qkv(150, 1, d, backend.device), [140, 10])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_image_among_windows_with_empty_segments_and_spare_rows(backend, dtype):
    lengths = [0, 4, 64, 0, 0, 200, 1, 16, 0]
    qkv = random_qkv(sum(lengths) + 70, 2, 72, backend.device, dtype, kv_heads=1)
    check_right_or_refused(backend, qkv, lengths)


@pytest.mark.parametrize("max_seqlen", [0, 1, 150, 100_000])
def test_max_seqlen_is_only_a_hint(backend, max_seqlen):
    check_packed(backend, random_qkv(160, 1, 80, backend.device), [10, 150], max_seqlen=max_seqlen)


def test_cross_attention_uses_the_keys_own_offsets(backend):
    qkv = random_qkv(80, 4, 40, backend.device, kv_heads=2, keys=160)
    check_packed(backend, qkv, [3, 0, 5, 70], [130, 9, 0, 11], scale=0.3)


@pytest.mark.parametrize(("queries", "keys"), [(16, 16), (70, 5), (3, 140)])
def test_batched_layout(backend, queries, keys):
    packed = random_qkv(3 * queries, 2, 72, backend.device, kv_heads=1, keys=3 * keys)
    qkv = [x.unflatten(0, (3, -1)) for x in packed]
    backend.check(backend.attend(*qkv), *qkv, [queries] * 3, [keys] * 3)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 2, 3), (0, 2, 1, 3), (3, 2, 1, 0)])
def test_batches_stored_in_any_order(backend, order):
    shape = (2, 9, 3, 24)
    qkv = [
        torch.empty_permuted(shape, order, device=backend.device).half().normal_() for _ in range(3)
    ]
    backend.check(backend.attend(*qkv), *qkv, [9, 9])


def test_each_call_uses_its_own_offsets(backend):
    qkv = random_qkv(8, 2, 80, backend.device)
    windows, image = offsets([4, 4], backend.device), offsets([8], backend.device)
    for _ in range(2):
        backend.check(backend.attend(*qkv, windows), *qkv, [4, 4])
        backend.check(backend.attend(*qkv, image), *qkv, [8])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_offsets_refilled_in_place(backend, mode):
    qkv = random_qkv(8, 2, 16, backend.device)
    with mode():
        cu_seqlens = offsets([4, 4], backend.device)
        backend.attend(*qkv, cu_seqlens)
        cu_seqlens[1] = 1
        backend.check(backend.attend(*qkv, cu_seqlens), *qkv, [1, 7])


def test_offsets_as_strided_int64_or_on_the_host(backend):
    qkv = random_qkv(9, 2, 16, backend.device)
    strided = torch.tensor([0, -1, 2, -1, 9], device=backend.device)[::2]
    for cu_seqlens in (strided, offsets([2, 7])):
        backend.check(backend.attend(*qkv, cu_seqlens), *qkv, [2, 7])


@pytest.mark.parametrize(
    ("tokens", "keys", "lengths", "key_lengths"),
    [(0, 0, [0], [0]), (5, 5, [], []), (5, 5, [0, 0], [0, 0]), (5, 0, [5], [0])],
)
def test_nothing_to_attend_to_gives_zeros(backend, tokens, keys, lengths, key_lengths):
    q, k, v = random_qkv(tokens, 2, 16, backend.device, keys=keys)
    cu_seqlens, cu_seqlens_k = (offsets(x, backend.device) for x in (lengths, key_lengths))
    out = backend.attend(q, k, v, cu_seqlens, cu_seqlens_k=cu_seqlens_k)
    assert torch.equal(out, torch.zeros_like(q))


def test_nan_in_one_segment_or_in_spare_rows_reaches_no_other(backend):
    qkv = random_qkv(200, 1, 72, backend.device)
    cu_seqlens = offsets([70, 30, 90], backend.device)
    clean = backend.attend(*qkv, cu_seqlens, max_seqlen=1000)
    for x in qkv:
        x[70:100] = x[190:] = torch.nan
    out = backend.attend(*qkv, cu_seqlens, max_seqlen=1000)
    assert torch.equal(out[:70], clean[:70])
    assert torch.equal(out[100:], clean[100:])


def test_logits_far_from_zero(backend):
    q, k, v = random_qkv(150, 1, 64, backend.device)
    check_packed(backend, (q.abs() * 8, -k.abs() * 8, v), [150])


@pytest.mark.parametrize(
    ("rise", "dtype"),
    [(rise, torch.float16) for rise in (8, 40, 400)]
    # Just within a fixed peak's range, past it, and past float32's.
    + [(rise, torch.bfloat16) for rise in (40, 60, 400)],
)
def test_logits_that_rise_along_the_keys(backend, rise, dtype):
    """Each tile of keys outweighs all before it, for some queries only."""
    q, k, v = random_qkv(20, 1, 80, backend.device, dtype, keys=400)
    q[:, :, 0] = torch.arange(20, device=backend.device)[:, None] % 3 - 1
    k[:, :, 0] = torch.linspace(0, 8 * rise, 400, device=backend.device)[:, None]
    check_packed(backend, (q, k, v), [20], [400], scale=0.125)


def test_logits_too_large_for_float32_give_the_answer_or_nan(backend):
    """All keys are equal, so the answer is the values' mean. Each query has another magnitude."""
    for dtype, largest in ((torch.float16, 60_000), (torch.bfloat16, 1e30)):
        q, k, v = random_qkv(200, 1, 16, backend.device, dtype, keys=130)
        if backend.name == "ascend310p" and dtype != torch.float16:
            continue  # its limit is documented, and it warns
        sizes = torch.logspace(1, math.log10(largest), 100, device=backend.device)
        q[:], k[:] = 0, 0  # with one product a logit, equal logits also round equally
        q[:, 0, 0], k[:, 0, 0] = torch.cat([sizes, -sizes]), largest
        out = backend.attend(q[None], k[None], v[None])[0]
        lost = out.isnan().all(-1)
        assert not lost[0] or dtype == torch.bfloat16
        torch.testing.assert_close(
            out[~lost].double(), v.double().mean(0).expand_as(out[~lost]), rtol=0, atol=3e-3
        )


def test_autocast_changes_nothing(backend):
    qkv, cu_seqlens = random_qkv(40, 2, 16, backend.device), offsets([40], backend.device)
    with torch.autocast(backend.device.type, torch.bfloat16):
        out = backend.attend(*qkv, cu_seqlens)
    assert torch.equal(out, backend.attend(*qkv, cu_seqlens))


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"),
    [(1, 1024, 128, 4), (512, 1, 8, 4), (1, 4096, 1, 4), (1, 1, 128, 64)],
)
def test_the_references_scratch_is_bounded(monkeypatch, batch, queries, keys, heads):
    monkeypatch.setattr(reference, "MAX_VALUES", 1 << 14)
    packed = random_qkv(batch * queries, heads, 32, kv_heads=heads // 2, keys=batch * keys)
    qkv = [x.unflatten(0, (batch, -1)) for x in packed]
    with sdpa_kernel(SDPBackend.MATH):  # which holds every score
        scratch, out = scratch_bytes(lambda: encoder_attention(*qkv))
    assert scratch < 7 * 4 * reference.MAX_VALUES
    assert_attends(out, *qkv, [queries] * batch, [keys] * batch)


def test_backward_raises(backend):
    qkv = [x.requires_grad_() for x in random_qkv(8, 2, 16, backend.device)]
    with pytest.raises(RuntimeError, match="computes no gradients"):
        check_packed(backend, qkv, [3, 5]).sum().backward()


segment_lengths = st.sampled_from([0, 1, 2, 15, 31, 63, 64, 65, 128, 129, 200])


@pytest.mark.slow
@given(
    segments=st.lists(st.tuples(segment_lengths, segment_lengths), min_size=1, max_size=3),
    cross=st.booleans(),
    spare=st.sampled_from([1, 3, 70]),
    heads=st.sampled_from([(1, 1), (2, 1), (3, 3)]),
    d=st.sampled_from([7, 24, 72, 80, 160]),
    dtype=st.sampled_from(DTYPES),
    gap=st.sampled_from([0, 1, 8]),
)
# Float32 rows that are not aligned to 16 bytes.
@example(segments=[(2, 0)], cross=False, spare=1, heads=(1, 1), d=24, dtype=torch.float32, gap=1)
def test_random_problems_inside_guard_bytes(backend, segments, cross, spare, heads, d, dtype, gap):
    assume(not backend.refusal(dtype, head_size=d))
    lengths = [queries for queries, _ in segments]
    key_lengths = [keys for _, keys in segments] if cross else lengths
    qkv = random_qkv(
        sum(lengths) + spare, heads[0], d, backend.device, dtype,
        kv_heads=heads[1], keys=sum(key_lengths) + spare,
    )  # fmt: skip
    inputs = [Guarded.holding(x, gap) for x in qkv]
    out = Guarded(qkv[0].shape, dtype, backend.device)
    cu_seqlens = [offsets(x, backend.device) for x in (lengths, key_lengths)]

    attend = ENCODER_ATTENTION.select(backend.name, backend.device, dtype, head_size=d)
    attend(EncoderCall(*(x.tensor for x in inputs), out.tensor, *cu_seqlens, max(lengths), d**-0.5))

    backend.check(out.tensor, *qkv, lengths, key_lengths)
    for guarded in (*inputs, out):
        guarded.assert_intact()


@pytest.mark.parametrize("cut", [1, 2])
def test_splitting_the_batch_changes_nothing(backend, cut):
    lengths = [37, 130, 5]
    fused = torch.randn(sum(lengths), 3, 2, 80, device=backend.device).half()

    def attend(rows, lengths):
        return backend.attend(*rows.unbind(1), offsets(lengths, backend.device), max_seqlen=130)

    rows = sum(lengths[:cut])
    parts = attend(fused[:rows], lengths[:cut]), attend(fused[rows:], lengths[cut:])
    whole = attend(fused, lengths)
    backend.check(whole, *fused.unbind(1), lengths)
    assert torch.equal(whole, torch.cat(parts))


@pytest.mark.parametrize(
    ("values", "message"),
    [([4, 4], "must start at 0"), ([0, 6, 4], "entry 2 is 4 after 6"), ([0, 9], "ends at 9")],
)
def test_bad_offsets_on_the_host_are_refused(backend, npu, values, message):
    qkv = random_qkv(8, 2, 16, backend.device)
    good, bad = offsets([1] * (len(values) - 1)), torch.tensor(values)
    with pytest.raises(ValueError, match=f"cu_seqlens .*{message}"):
        backend.attend(*qkv, bad)
    with pytest.raises(ValueError, match=f"cu_seqlens_k .*{message}"):
        backend.attend(*qkv, good, cu_seqlens_k=bad)
    assert not npu.calls
