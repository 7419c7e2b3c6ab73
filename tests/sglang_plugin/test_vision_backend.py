"""Our vision backend, in each form that SGLang's models call it."""

import sys
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from sglang_plugin.features import install_feature
from shared_ops import encoder_attention
from tests.support.npu_stand_in import UNPAD, HostReads, StandIn

pytestmark = pytest.mark.slow

HEADS, HEAD_DIM, LENGTH = 2, 72, 12


@pytest.fixture(scope="module")
def vision():
    from sglang.srt.layers.attention import vision

    assert install_feature("encoder_attention") is None
    return vision


@pytest.fixture
def attend(vision):
    backend = vision.QKV_BACKEND_IMPL["twinhull"](
        head_dim=HEAD_DIM, num_heads=HEADS, num_kv_heads=HEADS, flatten_batch=True
    )
    return lambda qkv, bsz=1, cu_seqlens=None, **call: backend(
        *qkv, cu_seqlens=cu_seqlens, bsz=bsz, seq_len=qkv.shape[1] // bsz, **call
    )


def random_qkv(rows):
    return torch.randn(3, rows * LENGTH, HEADS, HEAD_DIM)


def plain(qkv, scale=HEAD_DIM**-0.5, mask=0):
    q, k, v = qkv.double().transpose(1, 2)
    return ((q @ k.mT * scale + mask).softmax(-1) @ v).transpose(0, 1).float()


def by_segment(qkv, offsets, **options):
    return torch.cat([plain(qkv[:, a:b], **options) for a, b in pairwise(offsets)])


@pytest.mark.parametrize("form", ["tensor", "int64", "cache", "list", "metadata"])
def test_each_form_of_offsets(vision, attend, form):
    qkv, offsets = random_qkv(1), torch.tensor([0, 5, 5, LENGTH], dtype=torch.int32)
    call = {
        "tensor": {"cu_seqlens": offsets},
        "int64": {"cu_seqlens": offsets.long()},
        "cache": {"cu_seqlens": vision.SingletonCache(offsets)},
        "list": {"cu_seqlens": [offsets, offsets.diff(), 7]},
        "metadata": {"forward_metadata": vision.prepare_vision_attention_metadata(offsets, "cpu")},
    }[form]
    expected = by_segment(qkv, offsets.tolist(), scale=0.3)
    torch.testing.assert_close(attend(qkv, softmax_scale=0.3, **call), expected)


def test_without_offsets_each_row_is_an_image(vision, attend):
    qkv = random_qkv(2)
    for nothing in (None, vision.SingletonCache()):
        expected = by_segment(qkv, [0, LENGTH, 2 * LENGTH])
        torch.testing.assert_close(attend(qkv, 2, nothing), expected)


@pytest.mark.parametrize("lengths", [[7], [5, LENGTH, 3]])
def test_a_padded_batch_never_attends_to_its_padding(attend, lengths):
    qkv = random_qkv(len(lengths))
    out = attend(qkv, len(lengths), torch.tensor([0, *lengths]).cumsum(0))
    for row, length in enumerate(lengths):
        real = slice(row * LENGTH, row * LENGTH + length)
        torch.testing.assert_close(out[real], plain(qkv[:, real]))
    assert out.isfinite().all()


def test_a_mask_is_honoured(attend):
    qkv, causal = random_qkv(1), torch.ones(LENGTH, LENGTH).tril()
    out = attend(qkv, attention_mask=causal.bool()[None, None], softmax_scale=0.3)
    torch.testing.assert_close(out, plain(qkv, 0.3, causal.log()))


def windowed(qkv, window_size=(-1, -1), s_aux=None):
    """PyTorch's attention over one image. A sink is one more key, whose value is zero."""
    q, k, v = qkv.double().transpose(1, 2)
    left, right = (len(qkv[0]) if reach < 0 else reach for reach in window_size)
    mask = torch.ones(HEADS, q.shape[1], q.shape[1]).double().tril(right).triu(-left).log()
    if s_aux is not None:
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
        mask = torch.cat([mask, s_aux.double()[:, None, None].expand(-1, q.shape[1], 1)], dim=2)
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(0, 1).float()


SINKS = torch.tensor([2.0, -1.0], dtype=torch.bfloat16)  # as SGLang keeps them


@pytest.mark.parametrize(
    "call",
    [
        {"window_size": (2, 1)},
        {"window_size": [-1, 0]},
        {"s_aux": SINKS},
        {"window_size": (3, 3), "s_aux": SINKS},
    ],
)
def test_windows_and_sinks_in_each_layout(attend, call):
    qkv = random_qkv(2)
    layouts = [
        (1, torch.tensor([0, 7, 2 * LENGTH]), [(0, 7), (7, 2 * LENGTH)]),
        (2, None, [(0, LENGTH), (LENGTH, 2 * LENGTH)]),
        (2, torch.tensor([0, 7, 12]), [(0, 7), (LENGTH, LENGTH + 5)]),  # padded
    ]
    for bsz, offsets, images in layouts:
        out = attend(qkv, bsz, offsets, **call)
        for start, stop in images:
            torch.testing.assert_close(out[start:stop], windowed(qkv[:, start:stop], **call))


@pytest.mark.parametrize("call", [{"window_size": (2, 2)}, {"s_aux": SINKS}])
def test_a_mask_never_hides_a_window_or_sinks(attend, call):
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool)
    with pytest.raises(NotImplementedError, match="a mask, or a window and sinks"):
        attend(random_qkv(1), attention_mask=mask, **call)


def test_encoder_graphs_are_refused(vision, monkeypatch):
    monkeypatch.setenv("SGLANG_VIT_ENABLE_CUDA_GRAPH", "1")
    with pytest.raises(ValueError, match="SGLANG_VIT_ENABLE_CUDA_GRAPH"):
        vision.QKV_BACKEND_IMPL["twinhull"]()


@pytest.mark.parametrize(("soc_version", "backend"), [(202, "twinhull"), (220, "ascend_attn")])
def test_only_a_310p_leaves_sglangs_ascend_backend(vision, monkeypatch, soc_version, backend):
    monkeypatch.setitem(sys.modules, "torch_npu", StandIn(soc_version=soc_version))
    assert vision.VisionAttention._determine_attention_backend(None, "ascend_attn") == backend
    assert vision.VisionAttention._determine_attention_backend(None, "sdpa") == "sdpa"


def test_310p_layers_whose_tensors_claim_cuda_share_one_read_of_the_offsets(
    vision, attend, monkeypatch
):
    stand_in = StandIn()
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)  # as transfer_to_npu does
    as_on_the_chip = partial(encoder_attention, backend="ascend310p")
    monkeypatch.setattr("sglang_plugin.encoder.attention.encoder_attention", as_on_the_chip)
    qkv, offsets = random_qkv(1).half(), torch.tensor([0, 5, LENGTH])
    with HostReads() as host:
        outputs = [attend(qkv, cu_seqlens=offsets).float() for _ in range(3)]
    torch.testing.assert_close(outputs[-1], by_segment(qkv, [0, 5, LENGTH]), atol=5e-3, rtol=5e-3)
    assert [call[0] for call in stand_in.calls] == [UNPAD] * 3
    assert len(host.reads) == 1
