"""A bad call names its argument, and writes nothing."""

import math

import pytest
import torch

from shared_ops import positions_to_slots, sparse_mla_attention, write_mla_cache
from tests.shared_ops.sparse_mla.problems import BF16, problem

CPU = torch.device("cpu")


def zeros(*shape, dtype=BF16, device=CPU):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": zeros(2, 576)}, "q must have shape"),
        ({"q": zeros(2, 4, 576, dtype=torch.int8)}, "q must be"),
        ({"q": None}, "q must be a tensor"),
        ({"kv": zeros(8, 16, 512)}, "kv must have shape"),
        ({"kv": zeros(8, 16, 576, dtype=torch.float16)}, "kv must be torch.bfloat16"),
        ({"kv": zeros(8, 16, 656, dtype=torch.uint8)}, "bfloat16 .kv_format is 'plain'"),
        ({"kv": zeros(8, 576, 16).mT}, "kv must have stride 1"),
        ({"kv": zeros(8, 16, 576, device="meta")}, "kv must be on device"),
        ({"kv_format": "fp8_ds_mla"}, "kv must be torch.uint8"),
        ({"kv_format": "fp8"}, "kv_format must be one of"),
        ({"indices": zeros(2, 40, dtype=torch.int64)}, "indices must be torch.int32"),
        ({"indices": zeros(3, 40, dtype=torch.int32)}, "indices must have shape"),
        ({"indices": zeros(2, 2, 40, dtype=torch.int32)}, "indices must have shape"),
        ({"sm_scale": math.nan}, "sm_scale must be finite"),
        ({"sm_scale": torch.ones(1)}, "sm_scale must be a number"),
        ({"d_v": 0}, "d_v must be at least"),
        ({"d_v": 577}, "d_v must be at most"),
        ({"topk_length": zeros(3, dtype=torch.int32)}, "topk_length must have shape"),
        ({"attn_sink": zeros(4)}, "attn_sink must be torch.float32"),
        ({"attn_sink": zeros(3, dtype=torch.float32)}, "attn_sink must have shape"),
        ({"out": zeros(2, 4, 576)}, "out must have shape"),
        ({"out": zeros(1, 4, 512).expand(2, -1, -1)}, "out must not overlap"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"backend": "hopper"}, "needs an sm90 GPU"),
        ({"backend": "ampere"}, "needs an NVIDIA GPU|has no interpreter"),
    ],
)
def test_attention(change, message):
    out = zeros(2, 4, 512)
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_mla_attention(**problem(CPU) | {"out": out} | change)
    assert not out.any()


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"dtype": torch.float32}, {}, "its dtype must be"),
        ({"width": 640}, {}, "512 or 576 wide"),
        ({}, {"d_v": 576}, "d_v must be at most 512"),
        ({"kv_format": "fp8_ds_mla", "gap": 2}, {}, "multiples of 4 bytes"),
    ],
)
def test_triton_says_why_it_refuses(device, options, change, message):
    call = problem(device, **options) | change
    with pytest.raises(ValueError, match=message):
        sparse_mla_attention(**call, backend="triton")
    assert sparse_mla_attention(**call)[0].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latent": zeros(3, 256)}, "kv must have shape"),
        ({"rope": None}, "kv must have shape"),
        ({"rope": zeros(2, 64)}, "rope must have shape"),
        ({"slots": torch.arange(4)}, "slots must have shape"),
        ({"slots": torch.ones(3)}, "slots must be"),
        ({"kv_format": "fp8_ds_mla"}, "kv must be torch.uint8"),
        ({"kv_format": "fp8_ds_mla", "latent": zeros(3, 448)}, "latent must be 512 wide"),
        ({"backend": "hopper"}, "backend must be one of"),
    ],
)
def test_cache_write(change, message):
    kv = zeros(2, 4, 576)
    call = {"latent": zeros(3, 512) + 1, "rope": zeros(3, 64), "kv": kv, "slots": torch.arange(3)}
    with pytest.raises((TypeError, ValueError), match=message):
        write_mla_cache(**call | change)
    assert not kv.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": zeros(3, 8, dtype=torch.int64)}, "positions must be torch.int32"),
        ({"block_table": zeros(4, dtype=torch.int32)}, "block_table must have shape"),
        ({"request_ids": zeros(2, dtype=torch.int32)}, "request_ids must have shape"),
        ({"page_size": 0}, "page_size must be at least 1"),
        ({"out": zeros(3, 9, dtype=torch.int32)}, "out must have shape"),
    ],
)
def test_slot_mapping(change, message):
    call = {
        "positions": zeros(3, 8, dtype=torch.int32),
        "block_table": zeros(2, 4, dtype=torch.int32),
        "request_ids": zeros(3, dtype=torch.int32),
        "page_size": 16,
    }
    with pytest.raises((TypeError, ValueError), match=message):
        positions_to_slots(**call | change)
