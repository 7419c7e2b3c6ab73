"""Sparse MLA over rows of 512 values: DeepSeek V4-Flash's two caches, and GLM-5.3-Flash's one."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from benchmarks.harness import Call, Case, assert_near
from benchmarks.sparse_common import (
    bf16_rivals,
    filled_cache,
    flashmla_decode,
    random_values,
    result_check,
)
from benchmarks.sparse_prefill import TOKENS
from shared_ops import read_mla_cache, sparse_mla_attention
from shared_ops.formats import FP8_DS_MLA_POW2, FP8_DSV4, PLAIN
from shared_ops.models.v4.caches import Pages
from shared_ops.models.v4.chunks import Seen, attend_to_both
from shared_ops.runtime.arithmetic import round_up

CONTEXT, WINDOW, TOPK, WIDTH = 32768, 128, 512, 512
SCALE = WIDTH**-0.5
_BLOCK, _WINDOW_PAGE = 256, 64  # in tokens, as vLLM pages V4
_GLM_CONTEXT, _GLM_PAGE, _POOL, _GLM_COLUMNS = 16384, 64, 4, 2176


def cases() -> Iterator[Case]:
    for ratio, batch, heads in product((4, 128), (1, 16, 128), (8, 16, 64)):
        yield _v4_decode(ratio, batch, heads)
    for ratio, heads in product((4, 128), (8, 16, 64)):
        yield _v4_prefill(ratio, heads, FP8_DSV4.name)
    for heads in (8, 64):
        yield _v4_prefill(4, heads, PLAIN.name)
    for heads in (8, 64):
        yield _glm("decode, fp8, batch 16", heads, 16, 1, FP8_DS_MLA_POW2.name)
        yield _glm("prefill, bf16", heads, 1, TOKENS, PLAIN.name)


def _v4_call(ratio: int, heads: int, requests: int, tokens: int, kv_format: str) -> dict[str, Any]:
    """Each request's last `tokens`. They see a window, and the top-k or all of its entries."""
    entries, kept = CONTEXT // ratio, round_up(tokens - 1 + WINDOW, _WINDOW_PAGE)
    request, token = torch.cartesian_prod(torch.arange(requests), torch.arange(tokens)).cuda().T
    window = (request * kept + token)[:, None] + torch.arange(WINDOW, device="cuda")
    picks = torch.rand(len(token), entries, device="cuda").topk(min(TOPK, entries)).indices
    return {
        "q": random_values(len(token), heads, WIDTH),
        "kv": filled_cache(requests * kept, _WINDOW_PAGE, kv_format),
        "indices": window.int(),
        "extra_kv": filled_cache(requests * entries, _BLOCK // ratio, kv_format),
        "extra_indices": (picks.sort().values + request[:, None] * entries).int(),
        "sm_scale": SCALE,
        "kv_format": kv_format,
    }


def _v4_case(name: str, call: dict[str, Any], rival: Call, ours: Call | None = None) -> Case:
    q, columns = call["q"], WINDOW + call["extra_indices"].shape[1]
    some = slice(None, None, max(1, len(q) // 32))
    sample = {key: call[key][some] for key in ("q", "indices", "extra_indices")}
    expected, _, _ = sparse_mla_attention(**call | sample, backend="reference")
    rows = sum(len(call[key].unique()) for key in ("indices", "extra_indices"))

    def check(contender: str, result: Any) -> None:
        out = result if isinstance(result, torch.Tensor) else result[0]
        assert_near(contender, out.view(len(q), -1, WIDTH)[some, : q.shape[1]], expected, 1e-2)

    return Case(
        name=f"{name}, {q.shape[1]} heads",
        ours=ours or (lambda: sparse_mla_attention(**call)),
        rivals={"FlashMLA": rival},
        check=check,
        flops=4 * q.numel() * columns,
        memory_bytes=rows * call["kv"][0, 0].nbytes + 2 * q.nbytes,
    )


def _v4_decode(ratio: int, batch: int, heads: int) -> Case:
    call = _v4_call(ratio, heads, batch, 1, FP8_DSV4.name)
    extra = call["extra_kv"], call["extra_indices"][:, None]
    rival = flashmla_decode(call["q"], call["kv"], call["indices"][:, None], SCALE, *extra)
    return _v4_case(f"V4 decode, ratio {ratio}, batch {batch}", call, rival)


def _v4_prefill(ratio: int, heads: int, kv_format: str) -> Case:
    """FlashMLA's prefill takes one bf16 cache. Making that is not timed, but our decoding is."""
    call = _v4_call(ratio, heads, 1, TOKENS, kv_format)
    counts = [call[key].shape[0] * call[key].shape[1] for key in ("kv", "extra_kv")]
    rows = call["q"].new_empty((sum(counts), 1, WIDTH))
    for key, part in zip(("kv", "extra_kv"), rows[:, 0].split(counts), strict=True):
        slots = torch.arange(len(part), device="cuda")
        read_mla_cache(call[key], slots, part, kv_format=kv_format)
    indices = torch.cat([call["indices"], call["extra_indices"] + counts[0]], 1)[:, None]
    rival = bf16_rivals(call["q"], rows, indices)["FlashMLA"]
    ours = None if kv_format == PLAIN.name else _as_one_chunk(call)
    return _v4_case(f"V4 prefill, {kv_format}, ratio {ratio}", call, rival, ours)


def _as_one_chunk(call: dict[str, Any]) -> Call:
    """As the model runs a long prefill chunk: on rows decoded once."""
    q, numbers = call["q"], partial(torch.arange, dtype=torch.int32, device="cuda")

    def seen(kv: torch.Tensor, rows: torch.Tensor) -> Seen:
        return Seen(
            Pages(kv, numbers(len(kv))[None]), rows, rows.new_full((len(q),), rows.shape[1])
        )

    window = seen(call["kv"], call["indices"].flip(1))
    entries = seen(call["extra_kv"], call["extra_indices"])
    operands = q, window, window.rows, entries, window.rows.new_zeros(len(q)), [slice(0, len(q))]
    most_entries = call["extra_kv"].shape[:2].numel()
    return lambda: attend_to_both(*operands, most_entries, kv_format=call["kv_format"])


def _glm(name: str, heads: int, requests: int, tokens: int, kv_format: str) -> Case:
    """Each token sees its top-k pools of four rows, and three rows of the open pool."""
    q = random_values(requests * tokens, heads, WIDTH)
    kv = filled_cache(requests * _GLM_CONTEXT, _GLM_PAGE, kv_format)
    pools = torch.rand(len(q), _GLM_CONTEXT // _POOL, device="cuda").topk(TOPK + 1).indices
    slots = (pools.sort().values[..., None] * _POOL + torch.arange(_POOL, device="cuda")).flatten(1)
    slots = slots[:, :-1] + torch.arange(len(q), device="cuda")[:, None] // tokens * _GLM_CONTEXT
    padding = (0, _GLM_COLUMNS - slots.shape[1])
    indices = torch.nn.functional.pad(slots, padding, value=-1).int()[:, None]
    if kv_format == PLAIN.name:
        rival = bf16_rivals(q, kv.view(-1, 1, WIDTH), indices)["FlashMLA"]
    else:  # FlashMLA reads 656-byte rows only for a q with rope
        rival = flashmla_decode(torch.nn.functional.pad(q, (0, 64)), kv, indices, SCALE)
    return Case(
        name=f"GLM-5.3 {name}, {heads} heads",
        ours=lambda: sparse_mla_attention(q, kv, indices, SCALE, kv_format=kv_format),
        rivals={"FlashMLA": rival},
        check=result_check(q, kv, indices, kv_format),
        flops=4 * q.numel() * slots.shape[1],
        memory_bytes=len(slots.unique()) * kv[0, 0].nbytes + 2 * q.nbytes,
    )
