import pytest
import torch

from shared_ops import dequantize_weight, routed_experts
from shared_ops.experts import tuning
from tests.shared_ops.experts.problems import FORMATS, Experts, quantized

each_backend = pytest.mark.parametrize("backend", ["reference", "triton"])


@each_backend
@pytest.mark.parametrize(
    ("weight_format", "shapes"),
    [
        ("plain", {"hidden": 72, "inner": 40}),
        ("fp8_block", {"inner": 128, "block": (128, 128), "scale_dtype": torch.float32}),
        ("fp8_block", {"hidden": 96, "inner": 32, "block": (16, 32), "dtype": torch.float16}),
        ("mxfp4", {"hidden": 96, "inner": 96}),
        ("mxfp4", {"hidden": 64, "inner": 32, "dtype": torch.float16}),
    ],
)
def test_against_float64(device, backend, weight_format, shapes):
    experts = Experts(device, weight_format, **shapes)
    experts.check(experts.arguments(5), backend)


@each_backend
@pytest.mark.parametrize(("count", "tokens"), [(19, 10), (3, 35)], ids=["small", "large"])
def test_one_expert_fills_several_tiles(device, backend, count, tokens):
    experts = Experts(device, "mxfp4", count, hidden=32, inner=32)
    call = experts.arguments(tokens, topk=3, limit=None)
    call["expert_ids"] = call["expert_ids"].long()
    call["expert_ids"][:, 1:] = 1
    experts.check(call, backend)


def test_a_long_batch_goes_in_pieces(device, monkeypatch):
    monkeypatch.setattr(tuning, "MAX_PAIRS", 6)
    experts = Experts(device, "plain", hidden=32, inner=16)
    experts.check(experts.arguments(7), "triton")


def test_more_pairs_than_are_grouped_at_once(device):
    experts = Experts(device, "plain", 2, hidden=16, inner=16)
    call = experts.arguments(3, topk=tuning.GROUPED_PAIRS // 3 + 4)
    call["expert_ids"][:, 3:-6] = -1
    experts.check(call, "triton")


@each_backend
def test_skipped_and_unknown_experts_and_nan(device, backend):
    experts = Experts(device, "fp8_block", hidden=32, inner=32)
    call = experts.arguments(4)
    call["expert_ids"] = torch.tensor([[-1, -5], [0, 3], [0, 1], [1, 0]], device=device)
    call["x"][0], call["expert_weights"][0], call["x"][2, 7] = torch.nan, torch.nan, torch.nan
    out = routed_experts(**call, backend=backend)
    assert (out[0] == 0).all()
    assert out[1:3].isnan().all()
    for rows in (slice(3, 4), slice(0)):
        some = call | {name: call[name][rows] for name in ("x", "expert_ids", "expert_weights")}
        torch.testing.assert_close(routed_experts(**some, backend=backend), out[rows])
    call["down_scales"][1] = 255  # e8m0's NaN
    assert routed_experts(**call, backend=backend)[3].isnan().all()


@each_backend
@pytest.mark.parametrize(("matrix", "code"), [("gate_up", 0xFF), ("down", 0x7F)])
def test_a_nan_byte_shows_in_the_tokens_of_its_expert(device, backend, matrix, code):
    experts = Experts(device, "fp8_block", hidden=32, inner=32)
    call = experts.arguments(2)
    call["expert_ids"] = torch.tensor([[0, 1], [0, 2]], device=device)
    call[matrix].view(torch.uint8)[1, 5, 7] = code
    out = routed_experts(**call, backend=backend)
    assert out[0, 5].isnan()
    assert out[1].isfinite().all()


@pytest.mark.parametrize("weight_format", FORMATS[1:])
def test_dequantising_is_exact(weight_format):
    values, scales, exact = quantized((2, 8, 64), weight_format, None, (4, 16))
    assert torch.equal(dequantize_weight(values, scales, weight_format).double(), exact)
    scales = scales[1].view(torch.float8_e8m0fnu)
    assert torch.equal(dequantize_weight(values[1], scales, weight_format).double(), exact[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"weight_format": "int4"}, "weight_format must be one of"),
        (lambda c: {"weight_format": "plain"}, "gate_up must be torch.bfloat16 for 'plain'"),
        (lambda c: {"down_scales": None}, "down's scales must be given"),
        (lambda c: {"down_scales": c["down_scales"].half()}, "down's scales must be torch.float32"),
        (lambda c: {"down_scales": c["down_scales"][:, :3]}, "whole blocks"),
        (lambda c: {"down": c["down"][:2]}, r"down must have shape \[3, 128, inner\]"),
        (lambda c: {"down": c["down"][..., :32]}, r"matrices of \[64, 128\].* got \[128, 128\]"),
        (lambda c: {"gate_up": c["gate_up"].mT}, "gate_up must have stride 1"),
        (lambda c: {"expert_ids": c["expert_ids"][:, :0]}, "at least one column"),
        (lambda c: {"expert_weights": c["expert_weights"][1:]}, "expert_weights must have shape"),
        (lambda c: {"limit": 0}, "limit must be positive"),
    ],
)
def test_bad_input(change, message):
    call = Experts("cpu", "fp8_block").arguments(2)
    with pytest.raises((ValueError, TypeError), match=message):
        routed_experts(**call | change(call))


def test_blocks_that_the_shapes_do_not_settle_are_refused():
    values = torch.zeros(192, 128, dtype=torch.uint8)  # 128 rows and 64, or 96 twice?
    with pytest.raises(ValueError, match="whole blocks whose sides are powers of two"):
        dequantize_weight(values, torch.ones(2, 1), "fp8_block")
    with pytest.raises(ValueError, match="whole blocks of 1 by 32"):
        dequantize_weight(values, torch.ones(192, 16), "mxfp4")
