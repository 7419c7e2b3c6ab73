"""Sparse MLA over fp8 caches: DeepSeek V4-Flash's two, and prefill on rows decoded once."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from benchmarks.harness import Call, Case, assert_near
from benchmarks.sparse_common import bf16_rivals, flashmla, result_check
from benchmarks.sparse_prefill import ROWS, TOKENS, random_slots
from shared_ops import read_mla_cache, sparse_mla_attention, write_mla_cache
from shared_ops.formats import FP8_DSV4, format_named
from shared_ops.models.sparse.chunks import Chunk, attend_in_parts
from shared_ops.runtime.arithmetic import round_up

CONTEXT, WINDOW, TOPK, WIDTH = 32768, 128, 512, 512
SCALE = WIDTH**-0.5
_BLOCK, _WINDOW_PAGE = 256, 64  # in tokens, as vLLM pages V4


def cases() -> Iterator[Case]:
    for ratio, batch, heads in product((4, 128), (1, 16, 128), (8, 16, 64)):
        yield _v4_decode(ratio, batch, heads)
    for ratio, heads in product((4, 128), (8, 16, 64)):
        yield _v4_prefill(ratio, heads)
    for heads in (16, 64, 128):
        yield _decoded_prefill(heads)


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _filled(rows: int, page_size: int, kv_format: str = "fp8_dsv4", width: int = WIDTH) -> Any:
    """Each page is padded to a multiple of 576 bytes for V4, as the engines do."""
    size = page_size * format_named(kv_format).row_bytes(width, torch.bfloat16)
    stride = round_up(size, 576) if kv_format == FP8_DSV4.name else size
    memory = torch.empty(rows // page_size, stride, dtype=torch.uint8, device="cuda")
    kv, values = memory[:, :size].unflatten(1, (page_size, -1)), _random(rows, width)
    slots = torch.arange(rows, device="cuda")
    write_mla_cache(values[:, :512], values[:, 512:], kv, slots, kv_format=kv_format)
    return kv


def _v4_call(ratio: int, heads: int, requests: int, tokens: int) -> dict[str, Any]:
    """Each request's last `tokens`. They see a window, and the top-k or all of its entries."""
    entries, kept = CONTEXT // ratio, round_up(tokens - 1 + WINDOW, _WINDOW_PAGE)
    request, token = torch.cartesian_prod(torch.arange(requests), torch.arange(tokens)).cuda().T
    window = (request * kept + token)[:, None] + torch.arange(WINDOW, device="cuda")
    picks = torch.rand(len(token), entries, device="cuda").topk(min(TOPK, entries)).indices
    return {
        "q": _random(len(token), heads, WIDTH),
        "kv": _filled(requests * kept, _WINDOW_PAGE),
        "indices": window.int(),
        "extra_kv": _filled(requests * entries, _BLOCK // ratio),
        "extra_indices": (picks.sort().values + request[:, None] * entries).int(),
        "sm_scale": SCALE,
        "kv_format": FP8_DSV4.name,
    }


def _v4_case(name: str, call: dict[str, Any], rival: Call) -> Case:
    q, columns = call["q"], WINDOW + call["extra_indices"].shape[1]
    some = slice(None, None, max(1, len(q) // 32))
    sample = {key: call[key][some] for key in ("q", "indices", "extra_indices")}
    expected, _, _ = sparse_mla_attention(**call | sample, backend="reference")
    rows = sum(len(call[key].unique()) for key in ("indices", "extra_indices"))

    def check(contender: str, result: Any) -> None:
        out = result[0].view(len(q), -1, WIDTH)
        assert_near(contender, out[some, : q.shape[1]], expected, 1e-2)

    return Case(
        name=f"{name}, {q.shape[1]} heads",
        ours=lambda: sparse_mla_attention(**call),
        rivals={"FlashMLA": rival},
        check=check,
        flops=4 * q.numel() * columns,
        memory_bytes=rows * call["kv"].shape[2] + 2 * q.nbytes,
    )


def _v4_decode(ratio: int, batch: int, heads: int) -> Case:
    call = _v4_call(ratio, heads, batch, 1)
    # FlashMLA takes 64 or 128 heads. Neither the padding nor its schedule is timed.
    padded = torch.nn.functional.pad(call["q"], (0, 0, 0, 64 - heads))[:, None]
    schedule = [None, None]

    def rival() -> Any:
        out, lse, *schedule[:] = flashmla().sparse_decode_fwd(
            padded, call["kv"][:, :, None], call["indices"][:, None], None, None, *schedule,
            call["extra_kv"][:, :, None], call["extra_indices"][:, None], None,
            WIDTH, SCALE, None, False,
        )  # fmt: skip
        return out, lse

    return _v4_case(f"V4 decode, ratio {ratio}, batch {batch}", call, rival)


def _v4_prefill(ratio: int, heads: int) -> Case:
    """FlashMLA's prefill takes one bf16 cache. Making that is not timed."""
    call = _v4_call(ratio, heads, 1, TOKENS)
    counts = [call[key].shape[0] * call[key].shape[1] for key in ("kv", "extra_kv")]
    rows = call["q"].new_empty((sum(counts), 1, WIDTH))
    for key, part in zip(("kv", "extra_kv"), rows[:, 0].split(counts), strict=True):
        slots = torch.arange(len(part), device="cuda")
        read_mla_cache(call[key], slots, part, kv_format=FP8_DSV4.name)
    indices = torch.cat([call["indices"], call["extra_indices"] + counts[0]], 1)[:, None]
    rival = bf16_rivals(call["q"], rows, indices)["FlashMLA"]
    return _v4_case(f"V4 prefill, ratio {ratio}", call, rival)


def _decoded_prefill(heads: int, kv_format: str = "fp8_ds_mla", topk: int = 2048) -> Case:
    """V3.2's shapes, against twinhull's own kernels on the fp8 rows and on a bf16 cache."""
    q, kv, scale = _random(TOKENS, heads, 576), _filled(ROWS, 64, kv_format, 576), 576**-0.5
    indices, slots = random_slots(topk).int(), torch.arange(ROWS, device="cuda")
    lengths, plain = indices.new_full((TOKENS,), topk), q.new_empty((ROWS, 1, 576))
    read_mla_cache(kv, slots, plain[:, 0], kv_format=kv_format)
    chunks = [Chunk(slice(0, TOKENS), slots)]
    return Case(
        name=f"V3.2 prefill, decoded once, {heads} heads",
        ours=lambda: attend_in_parts(q, kv, indices, lengths, scale, 512, kv_format, chunks),
        rivals={
            "twinhull fp8": lambda: sparse_mla_attention(
                q, kv, indices, scale, kv_format=kv_format
            ),
            "twinhull bf16": lambda: sparse_mla_attention(q, plain, indices, scale),
        },
        check=result_check(q, kv, indices, kv_format),
        flops=2 * TOKENS * topk * heads * (576 + 512),
        memory_bytes=q.nbytes * (1 + 512 / 576) + kv.nbytes + indices.nbytes,
    )
