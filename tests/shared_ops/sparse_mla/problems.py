"""Random sparse MLA calls, and their answer in float64 from the contract alone."""

import math

import torch

from shared_ops import sparse_mla_attention
from tests.support.tensors import Guarded, relative_error

BF16, FP16 = torch.bfloat16, torch.float16


def pack_fp8(codes, scales, rope):
    return torch.cat([codes, scales.view(torch.uint8), rope.view(torch.uint8)], -1)


def unpack_fp8(rows):
    codes, scales, rope = (part.contiguous() for part in rows.split([512, 16, 128], -1))
    scales = scales.view(torch.float32).double().repeat_interleave(128, -1)
    latent = codes.view(torch.float8_e4m3fn).double() * scales
    return torch.cat([latent, rope.view(BF16).double()], -1)


def random_rows(count, width, dtype, kv_format, device):
    if kv_format == "plain":
        return torch.randn(count, width, device=device).to(dtype)
    codes = (100 * torch.randn(count, 512, device=device)).clamp(-448, 448)
    scales = (0.5 + torch.rand(count, 4, device=device)) / 100  # not powers of two
    rope = torch.randn(count, 64, device=device).to(BF16)
    return pack_fp8(codes.to(torch.float8_e4m3fn).view(torch.uint8), scales, rope)


def problem(
    device, tokens=2, heads=4, topk=40, *, width=576, dtype=BF16, kv_format="plain",
    pages=8, page_size=16, gap=0, invalid=0.2,
):  # fmt: skip
    """Keyword arguments for a call. The rows that no index names, and the gaps, hold NaN."""
    count = pages * page_size
    indices = torch.randint(count, (tokens, topk), dtype=torch.int32, device=device)
    wild = torch.tensor([-1, -7, count, 2143289344, -(2**31)], dtype=torch.int32, device=device)
    is_wild = torch.rand(tokens, topk, device=device) < invalid
    rows = random_rows(count, width, dtype, kv_format, device)
    unnamed = torch.ones(count, dtype=torch.bool, device=device)
    unnamed[indices[~is_wild].long()] = False
    rows.view(torch.uint8)[unnamed] = 0xFF
    return {
        "q": torch.randn(tokens, heads, width, device=device).to(dtype),
        "kv": Guarded.holding(rows.view(pages, page_size, -1), gap).tensor,
        "indices": torch.where(is_wild, wild[indices.long() % len(wild)], indices),
        "sm_scale": width**-0.5,
        "kv_format": kv_format,
    }


def exact(q, kv, indices, sm_scale, d_v=512, topk_length=None, attn_sink=None, kv_format="plain"):
    tokens, heads, width = q.shape
    pages, page_size, _ = kv.shape
    out = q.new_zeros(tokens, heads, d_v, dtype=torch.float64)
    max_logits = q.new_full((tokens, heads), -math.inf, dtype=torch.float64)
    lse = -max_logits
    for token, slots in enumerate(indices.flatten(1).long()):
        if topk_length is not None:
            slots = slots[: max(0, int(topk_length[token]))]
        slots = slots[(slots >= 0) & (slots < pages * page_size)]
        if not len(slots):
            continue
        rows = kv[slots // page_size, slots % page_size]
        rows = rows.double() if kv_format == "plain" else unpack_fp8(rows)
        logits = q[token].double() @ rows[:, :width].T * sm_scale
        max_logits[token], lse[token] = logits.amax(1), logits.logsumexp(1)
        out[token] = logits.softmax(1) @ rows[:, :d_v]
        if attn_sink is not None:
            out[token] *= torch.sigmoid(lse[token] - attn_sink)[:, None]
    return out, max_logits, lse


def assert_matches(result, expected):
    out, max_logits, lse = result
    assert max_logits.dtype == lse.dtype == torch.float32
    torch.testing.assert_close(out.double(), expected[0], atol=1e-2, rtol=1e-2)
    assert relative_error(out, expected[0]) < 1e-2
    torch.testing.assert_close(max_logits.double(), expected[1], atol=1e-3, rtol=0)
    torch.testing.assert_close(lse.double(), expected[2], atol=1e-3, rtol=0)


def check(call, backend, batch_invariant=False):
    """Run the call into a poisoned, guarded output, and compare it with float64."""
    q = call["q"]
    out = Guarded((*q.shape[:2], call.get("d_v", 512)), q.dtype, q.device, gap=16)
    result = sparse_mla_attention(
        **call, out=out.tensor, batch_invariant=batch_invariant, backend=backend
    )
    assert result[0] is out.tensor
    out.assert_intact()
    assert_matches(result, exact(**call))
    return result
