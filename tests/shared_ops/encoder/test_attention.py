"""The contract of `encoder_attention`, on every backend."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st

from shared_ops import encoder_attention
from shared_ops.encoder.attention import OPERATOR
from shared_ops.encoder.problem import Problem
from tests.shared_ops.encoder.problems import assert_attends, random_qkv
from tests.support.attention import offsets
from tests.support.tensors import Guarded

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture(params=OPERATOR.backends)
def backend(request, device, npu):
    name = request.param
    on_stand_in = name == "ascend310p"
    device = torch.device("cpu") if on_stand_in else device
    if reason := OPERATOR.support(device, torch.float16)[name]:
        pytest.skip(reason)
    return SimpleNamespace(
        name=name,
        device=device,
        refusal=partial(OPERATOR.backends[name].refusal, device),
        attend=partial(encoder_attention, backend=name),
        check=partial(assert_attends, computed_in=torch.float16 if on_stand_in else None),
    )


def check_packed(backend, qkv, lengths, key_lengths=None, scale=None, **options):
    cu_seqlens_k = key_lengths and offsets(key_lengths, backend.device)
    cu_seqlens = offsets(lengths, backend.device)
    out = backend.attend(*qkv, cu_seqlens, cu_seqlens_k=cu_seqlens_k, scale=scale, **options)
    backend.check(out, *qkv, lengths, key_lengths, scale)
    return out


@pytest.mark.parametrize("d", [1, 8, 20, 40, 64, 72, 80, 96, 104, 128, 136, 256])
def test_head_sizes(backend, d):
    if reason := backend.refusal(torch.float16, head_size=d):
        pytest.skip(reason)
    check_packed(backend, random_qkv(150, 1, d, backend.device), [140, 10])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_image_among_windows_with_empty_segments_and_spare_rows(backend, dtype):
    if reason := backend.refusal(dtype):
        pytest.skip(reason)
    lengths = [0, 4, 64, 0, 0, 200, 1, 16, 0]
    qkv = random_qkv(sum(lengths) + 70, 2, 72, backend.device, dtype, kv_heads=1)
    check_packed(backend, qkv, lengths)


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


@pytest.mark.parametrize("rise", [8, 40, 400])
def test_logits_that_rise_along_the_keys(backend, rise):
    """Each tile of keys outweighs all before it, for some queries only."""
    q, k, v = random_qkv(20, 1, 80, backend.device, keys=400)
    q[:, :, 0] = torch.arange(20, device=backend.device)[:, None] % 3 - 1
    k[:, :, 0] = torch.linspace(0, 8 * rise, 400, device=backend.device)[:, None]
    check_packed(backend, (q, k, v), [20], [400], scale=0.125)


def test_inputs_that_track_gradients(backend):
    qkv = [x.requires_grad_() for x in random_qkv(8, 2, 16, backend.device)]
    assert not check_packed(backend, qkv, [3, 5]).requires_grad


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
# Float32 rows that are not aligned to 16 bytes, which PyTorch's CUDA attention refuses.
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

    attend = OPERATOR.select(backend.name, backend.device, dtype, head_size=d)
    attend(Problem(*(x.tensor for x in inputs), out.tensor, *cu_seqlens, max(lengths), d**-0.5))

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
