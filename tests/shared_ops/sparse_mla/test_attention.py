"""The contract of sparse MLA attention, on every backend."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shared_ops import sparse_mla_attention, triton_bf16_mla_sparse_interface
from shared_ops.runtime.devices import gpu_of
from tests.shared_ops.sparse_mla.problems import (
    BF16,
    FP16,
    assert_matches,
    check,
    exact,
    pack_fp8,
    problem,
    random_rows,
)

# One for each kernel and tiling that a head count can select.
HEAD_COUNTS = [3, 24, 70]


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("heads", HEAD_COUNTS)
@pytest.mark.parametrize("width", [576, 512])
def test_matches_float64(device, backend, kv_format, heads, width):
    check(problem(device, 1, heads, 70, width=width, kv_format=kv_format), backend)


@pytest.mark.parametrize("heads", [3, 40])
@pytest.mark.parametrize("power", [-40, 40])
def test_split_fp8_values_may_be_far_outside_float16(device, backend, heads, power):
    call = problem(device, 1, heads, 128, kv_format="fp8_ds_mla")
    usual, _, _ = check(call, backend)
    call["kv"][..., 512:528].view(torch.float32).mul_(2.0**power)
    call["q"][..., :512] *= 2.0**-power
    out, _, _ = sparse_mla_attention(**call, backend=backend)
    torch.testing.assert_close(out * 2.0**-power, usual)


@pytest.mark.parametrize("heads", [3, 40])
def test_fp8_logits_that_rise_in_one_head_alone(device, backend, heads):
    """A kernel may rescale its sums only in the steps where some head's logits have risen far."""
    slopes = torch.tensor([-0.25, 0.004, 0.03, 0.25], device=device)  # of the logits, by the row
    call = problem(device, len(slopes), heads, 256, kv_format="fp8_ds_mla", pages=16, invalid=0)
    rows = random_rows(256, 576, BF16, "fp8_ds_mla", device)
    rows[:, 528:].view(BF16)[:, 0] = torch.arange(256, device=device)
    call["kv"] = rows.view(16, 16, -1)
    call["indices"][:] = torch.arange(256, device=device)
    call["q"][..., 512] = 0
    for token, head in enumerate((0, 1, heads // 2, heads - 1)):
        call["q"][token, head, 512] = slopes[token] / call["sm_scale"]
    check(call, backend, batch_invariant=True)


@pytest.mark.parametrize("heads", [3, 40])
def test_float16(device, backend, kv_format, heads):
    call = problem(device, 1, heads, dtype=FP16, kv_format=kv_format)
    if backend in ("hopper", "ampere") and kv_format != "plain":
        with pytest.raises(ValueError, match="bfloat16"):
            sparse_mla_attention(**call, backend=backend)
    else:
        check(call, backend)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**16),
    tokens=st.integers(1, 4),
    heads=st.integers(1, 72),
    topk=st.integers(1, 200),
    paging=st.sampled_from([(1, 0), (1, 16), (7, 32), (64, 0)]),
    invalid=st.sampled_from([0.0, 0.3, 0.97]),
    batch_invariant=st.booleans(),
)
def test_random_calls(
    device, backend, kv_format, seed, tokens, heads, topk, paging, invalid, batch_invariant
):
    torch.manual_seed(seed)
    page_size, gap = paging
    call = problem(
        device, tokens, heads, topk,
        kv_format=kv_format, page_size=page_size, gap=gap, invalid=invalid,
    )  # fmt: skip
    call["topk_length"] = torch.randint(-2, topk + 9, (tokens,), dtype=torch.int32, device=device)
    call["attn_sink"] = 3 * torch.randn(heads, device=device)
    call["q"] = call["q"].transpose(0, 1).contiguous().transpose(0, 1)
    check(call, backend, batch_invariant)


@pytest.mark.slow
@pytest.mark.parametrize("topk", [2051, 2176])
def test_topk_need_not_be_a_power_of_two(device, backend, topk):
    check(problem(device, 1, 4, topk), backend)


@pytest.mark.parametrize("heads", [3, 40])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_leading_tiles_of_padding_are_skipped(device, backend, heads, batch_invariant):
    call = problem(device, 1, heads, 256, pages=1, invalid=0)
    call["indices"] = ints([[-1] * 64 + list(range(16))], device)
    check(call, backend, batch_invariant)


@pytest.mark.parametrize("heads", [3, 40])
def test_a_token_without_slots_gives_zeros(device, backend, heads):
    call = problem(device, 4, heads, 8, invalid=0)
    out, max_logits, lse = check(call | {"topk_length": ints([5, 5, 5, 0], device)}, backend)
    assert not out[3].any()
    assert (max_logits[3] == -math.inf).all()
    assert (lse[3] == math.inf).all()


@pytest.mark.parametrize("sizes", [(0, 4, 8), (2, 0, 8), (2, 4, 0)], ids=str)
def test_empty_dimensions(device, backend, sizes):
    call = problem(device, *sizes)
    assert_matches(sparse_mla_attention(**call, backend=backend), exact(**call))


def test_an_empty_cache_has_no_valid_slot(device, backend):
    call = problem(device)
    out, _, _ = check(call | {"kv": call["kv"][:0]}, backend)
    assert not out.any()


def test_the_tokens_past_a_full_wave(device, backend):
    call = problem(device, gpu_of(device).multiprocessors + 1, 2, 130)
    lengths = torch.randint(131, (len(call["q"]),), dtype=torch.int32, device=device)
    check(call | {"topk_length": lengths}, backend)


def test_splits_are_weighted_by_their_share(device, backend):
    """Two rows of 0 and eight of 10, far enough apart to fall to different programs."""
    kv = torch.zeros(2, 1, 576, dtype=BF16, device=device)
    kv[1] = 10
    indices = ints([[0] * 2 + [-1] * 500 + [1] * 8], device)
    q = torch.zeros(1, 1, 576, dtype=BF16, device=device)
    out, _, lse = sparse_mla_attention(q, kv, indices, 1.0, backend=backend)
    assert (out == 8).all()
    assert lse.item() == pytest.approx(math.log(10), abs=1e-5)


@pytest.mark.parametrize("heads", [1, 40])
@pytest.mark.parametrize("gap", [0, 500], ids=["unsplit", "split"])
def test_tied_huge_logits_keep_their_count(device, backend, heads, gap):
    """Logits of 10⁸, beside which float32 cannot hold the logarithm of the rows' number."""
    kv = torch.full((2, 1, 576), 2000, dtype=FP16, device=device)
    q = torch.full((1, heads, 576), 2000, dtype=FP16, device=device)
    q[..., 0], kv[1, 0, 0] = 0, 1000
    indices = ints([[0] * 3 + [-1] * gap + [1]], device)
    out, _, _ = sparse_mla_attention(q, kv, indices, 576**-0.5, backend=backend)
    assert (out[..., 0] == 1750).all()
    assert (out[..., 1:] == 2000).all()


@pytest.mark.parametrize("heads", [1, 40])
@pytest.mark.parametrize("gap", [0, 500], ids=["unsplit", "split"])
@pytest.mark.parametrize("size", [-(2.0**70), -(2.0**50), 2.0**70])
def test_logits_beyond_float32_are_right_or_nan(device, backend, heads, gap, size):
    kv = torch.full((1, 1, 576), size, dtype=BF16, device=device)
    q = torch.full((1, heads, 576), abs(size), dtype=BF16, device=device)
    indices = ints([[0] + [-1] * gap + [0]], device)
    out, _, _ = sparse_mla_attention(q, kv, indices, 1.0, backend=backend)
    assert (out == size).all() or out.isnan().all()


def test_a_rope_beyond_float16_does_not_drop_its_row(device):
    call = problem(device, 1, 4, dtype=FP16, kv_format="fp8_ds_mla", invalid=0)
    page, row = divmod(int(call["indices"][0, 0]), 16)
    call["kv"][page, row, 528:].view(BF16)[0] = -1e5
    call["q"][..., 512] = 1e-4
    out, _, _ = sparse_mla_attention(**call, backend="triton")
    assert out.isnan().all()


@pytest.mark.parametrize("heads", [4, 40])
@pytest.mark.parametrize("topk", [12, 330], ids=["whole", "split"])
def test_the_sink_takes_weight_and_leaves_the_statistics(device, backend, heads, topk):
    call = problem(device, 2, heads, topk)
    call["indices"][1] = -1
    sink = torch.tensor([-math.inf, math.inf, 3.0, -1.0], device=device).repeat(heads // 4)
    out, _, _ = check(call | {"attn_sink": sink}, backend)
    assert not out[:, 1].any()


@pytest.mark.parametrize("heads", [3, 40])
@pytest.mark.parametrize("sm_scale", [0, -0.05, 2.0])
def test_any_finite_scale(device, backend, heads, sm_scale):
    check(problem(device, 1, heads) | {"sm_scale": sm_scale}, backend)


@pytest.mark.parametrize("heads", [3, 40])
def test_a_narrower_value(device, backend, heads):
    check(problem(device, 1, heads, 200) | {"d_v": 200}, backend)


@pytest.mark.parametrize("heads", [3, 40])
def test_inputs_may_be_any_views(device, backend, heads):
    call = problem(device, 2, heads) | {"topk_length": ints([30, 0, 9, 0], device)[::2]}
    call["q"] = torch.cat([call["q"][..., :1], call["q"]], -1)[..., 1:]
    call["indices"] = call["indices"].repeat_interleave(2, -1)[:, None, ::2]
    call["attn_sink"] = torch.randn(2 * heads, device=device)[::2]
    check(call, backend)


def test_rows_may_be_strided_within_a_page(device, backend, kv_format):
    call = problem(device, kv_format=kv_format)
    check(call | {"kv": call["kv"].transpose(0, 1).contiguous().transpose(0, 1)}, backend)


@pytest.mark.parametrize("heads", [1, 40])
def test_every_finite_e4m3_byte_decodes_exactly(device, backend, heads):
    codes = torch.arange(512, device=device).to(torch.uint8)[None]
    codes[codes & 0x7F == 0x7F] = 0
    rope = torch.zeros(1, 64, dtype=BF16, device=device)
    kv = pack_fp8(codes, torch.ones(1, 4, device=device), rope)[None]
    q = torch.zeros(1, heads, 576, dtype=BF16, device=device)
    out, _, _ = sparse_mla_attention(
        q, kv, ints([[0]], device), 1.0, kv_format="fp8_ds_mla", backend=backend
    )
    assert (out[0].float() == codes.view(torch.float8_e4m3fn).float()).all()


def test_small_fp8_scales_survive_float16(device):
    call = problem(device, 1, 4, 120, dtype=FP16, kv_format="fp8_ds_mla")
    call["kv"][..., 512:528].view(torch.float32).mul_(2e-3)
    check(call | {"sm_scale": 0.5}, "triton")


@pytest.mark.parametrize("heads", [3, 40])
def test_nan_in_a_selected_row_shows_in_that_token_alone(device, backend, heads):
    call = problem(device, 2, heads, 200, invalid=0)
    call["kv"][0, 0] = math.nan
    call["indices"].masked_fill_(call["indices"] == 0, -1)[1, 150] = 0
    out, _, lse = sparse_mla_attention(**call, backend=backend)
    assert out[0].isfinite().all()
    assert out[1].isnan().all()
    assert lse[1].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("heads", [3, 40])
def test_batch_invariant_is_bitwise(device, backend, kv_format, heads):
    tokens, topk = (32, 2048) if device.type == "cuda" else (6, 100)
    call = problem(device, tokens, heads, topk, kv_format=kv_format)
    options = {"batch_invariant": True, "backend": backend}
    together = sparse_mla_attention(**call, **options)
    last = call | {"q": call["q"][-1:], "indices": call["indices"][-1:]}
    for alone, batched in zip(sparse_mla_attention(**last, **options), together, strict=True):
        assert torch.equal(alone[0], batched[-1])


@pytest.mark.parametrize(("width", "block_dpe"), [(576, 64), (512, 0)])
def test_the_vllm_interface(device, width, block_dpe):
    call = problem(device, 1, 8, width=width, page_size=1)
    q, kv, indices, scale = call["q"], call["kv"], call["indices"][:, None], call["sm_scale"]
    padded_sink = torch.randn(64, device=device)
    result = triton_bf16_mla_sparse_interface(q, kv, indices, scale, 512, block_dpe, padded_sink)
    assert_matches(result, exact(**call, attn_sink=padded_sink[:8]))


def test_the_reference_takes_float32_and_any_width(device):
    call = problem(device, width=48, dtype=torch.float32) | {"d_v": 32}
    out, _, _ = sparse_mla_attention(**call)
    torch.testing.assert_close(out, exact(**call)[0].float())


def test_traces_under_torch_compile(device):
    call = problem(device)
    compiled = torch.compile(sparse_mla_attention, fullgraph=True, backend="aot_eager")
    assert_matches(compiled(**call), exact(**call))
