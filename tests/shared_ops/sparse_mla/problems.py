"""Random sparse MLA calls, and their answer in float64 from the contract alone."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import torch

from shared_ops import sparse_mla_attention
from shared_ops.sparse_mla import sharing, tuning
from tests.support.tensors import Guarded, relative_error

BF16, FP16 = torch.bfloat16, torch.float16


def pack_fp8(codes, scales, rope):
    return torch.cat([codes, scales.view(torch.uint8), rope.view(torch.uint8)], -1)


def unpack_fp8(rows):
    codes, scales, rope = (part.contiguous() for part in rows.split([512, 16, 128], -1))
    scales = scales.view(torch.float32).double().repeat_interleave(128, -1)
    latent = codes.view(torch.float8_e4m3fn).double() * scales
    return torch.cat([latent, rope.view(BF16).double()], -1)


def as_pages(rows, page_size, kv_format):
    """In `rows`, an fp8_dsv4 row still has its 8 bytes of scales at its end."""
    pages = rows.view(-1, page_size, rows.shape[1])
    if kv_format != "fp8_dsv4":
        return pages
    return torch.cat([pages[..., :576].flatten(1), pages[..., 576:].flatten(1)], 1).view_as(pages)


def stored_values(kv, slots, kv_format):
    """The rows in these slots, in float64."""
    page_size = kv.shape[1]
    pages, index = slots // page_size, slots % page_size
    if kv_format == "plain":
        return kv[pages, index].double()
    if kv_format != "fp8_dsv4":
        return unpack_fp8(torch.nn.functional.pad(kv[pages, index], (0, 656 - kv.shape[2])))

    def bytes_at(first, count):
        return kv.flatten(1)[pages[:, None], first[:, None] + torch.arange(count, device=kv.device)]

    codes = bytes_at(576 * index, 448).view(torch.float8_e4m3fn).double()
    scales = 2 ** (bytes_at(576 * page_size + 8 * index, 7).double() - 127)
    rope = bytes_at(576 * index + 448, 128).view(BF16).double()
    return torch.cat([codes * scales.repeat_interleave(64, 1), rope], 1)


def random_rows(count, width, dtype, kv_format, device):
    if kv_format == "plain":
        return torch.randn(count, width, device=device).to(dtype)
    codes = (100 * torch.randn(count, 512, device=device)).clamp(-448, 448)
    codes = codes.to(torch.float8_e4m3fn).view(torch.uint8)
    scales = (0.5 + torch.rand(count, 4, device=device)) / 100  # not powers of two
    rope = torch.randn(count, 64, device=device).to(BF16)
    if kv_format == "fp8_dsv4":
        exponents = torch.randint(118, 122, (count, 8), dtype=torch.uint8, device=device)
        exponents[:, 7] = 0xFF  # the padding may hold anything
        return torch.cat([codes[:, :448], rope.view(torch.uint8), exponents], 1)
    return pack_fp8(codes, scales, rope)[:, : 528 if kv_format == "fp8_nope" else None].clone()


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
        "kv": Guarded.holding(as_pages(rows, page_size, kv_format), gap).tensor,
        "indices": torch.where(is_wild, wild[indices.long() % len(wild)], indices),
        "sm_scale": width**-0.5,
        "kv_format": kv_format,
    }


def neighbours(device, tokens, heads, topk, **options):
    """As `problem`, but the tokens have most of their rows in common, and repeat none."""
    call = problem(device, tokens, heads, topk, pages=topk // 2, **options)
    kv = call["kv"]
    count = kv.shape[0] * kv.shape[1]
    kv.normal_()
    scores = torch.rand(count, device=device) + torch.rand(tokens, count, device=device) / 16
    slots, given = scores.topk(topk).indices.int(), call["indices"]
    return call | {"indices": slots.where((given >= 0) & (given < count), given)}


@contextmanager
def sharing_any_batch():
    """Small calls share their gathers as long ones do. Yields a list of their unions' lengths."""
    lengths, grouped = [], sharing._grouped

    def watched(call, size, unions):
        lengths.append(unions.lengths.clone())
        return grouped(call, size, unions)

    least = {"MIN_SHARED_TOKENS": 8, "MIN_SHARED_COLUMNS": 1, "MIN_SHARED_SELECTIONS": 1}
    with (
        patch.multiple(tuning, **least),
        patch.object(tuning.Grouping, "least_overlap", return_value=0.3),
        patch.object(sharing, "_grouped", watched),
    ):
        yield lengths


def share_with_a_union(lengths):
    """Of the groups in that list, which is emptied."""
    groups = torch.cat(lengths)
    lengths.clear()
    return (groups >= 0).float().mean().item()


def with_extra(call, topk=24, **paging):
    """The call with a second cache. `paging` is as for `problem`."""
    q, kv_format = call["q"], call["kv_format"]
    extra = problem(
        q.device, len(q), 1, topk, width=q.shape[2], dtype=q.dtype, kv_format=kv_format, **paging
    )
    return call | {"extra_kv": extra["kv"], "extra_indices": extra["indices"]}


def _selected_rows(token, kv, indices, lengths, kv_format):
    slots = indices[token].flatten().long()
    if lengths is not None:
        slots = slots[: max(0, int(lengths[token]))]
    return stored_values(kv, slots[(slots >= 0) & (slots < kv.shape[0] * kv.shape[1])], kv_format)


def exact(
    q, kv, indices, sm_scale, d_v=512, topk_length=None, attn_sink=None, kv_format="plain",
    extra_kv=None, extra_indices=None, extra_topk_length=None,
):  # fmt: skip
    tokens, heads, width = q.shape
    caches = [(kv, indices, topk_length)]
    if extra_kv is not None:
        caches.append((extra_kv, extra_indices, extra_topk_length))
    out = q.new_zeros(tokens, heads, d_v, dtype=torch.float64)
    max_logits = q.new_full((tokens, heads), -math.inf, dtype=torch.float64)
    lse = -max_logits
    for token in range(tokens):
        rows = torch.cat([_selected_rows(token, *cache, kv_format) for cache in caches])
        if not len(rows):
            continue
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


def check(call, backend, batch_invariant=False, gap=16):
    """Run the call into a poisoned, guarded output, and compare it with float64."""
    q = call["q"]
    out = Guarded((*q.shape[:2], call.get("d_v", 512)), q.dtype, q.device, gap)
    result = sparse_mla_attention(
        **call, out=out.tensor, batch_invariant=batch_invariant, backend=backend
    )
    assert result[0] is out.tensor
    out.assert_intact()
    assert_matches(result, exact(**call))
    return result
