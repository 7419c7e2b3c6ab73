"""The indexer, scores and top-k together, beside DeepGEMM's scores followed by vLLM's top-k.

For a prefill, DeepGEMM is handed the keys already gathered from their pages. We read the pages.
"""

from collections.abc import Iterator
from functools import cache
from types import ModuleType

import torch

from benchmarks.harness import Case
from benchmarks.rivals import load_vllm_library, rival_module
from shared_ops import index_cache_views, indexer_scores, indexer_topk, write_index_cache

_DIM, _PAGE, _TOPK = 128, 64, 2048
_CHECKED_TOKENS = 4
_LEAST_AGREEMENT = 0.99  # fp8 tensor cores round, which swaps a few keys at the threshold
_RIVAL = "DeepGEMM + vLLM's top-k"
_MOST_COOPERATIVE_ROWS = 64  # vLLM's own choice between its two kernels for decode


def cases() -> Iterator[Case]:
    prefills = [(4096, 32768, 64), (3500, 30016, 64), (3500, 30016, 32), (8192, 8192, 64)]
    for tokens, keys, heads in [*prefills, (1024, 120000, 64)]:
        yield selection_case(1, tokens, keys, heads)
    decodes = [(1, 32768, 64), (2, 30016, 64), (20, 30016, 64), (20, 30016, 32), (64, 32768, 64)]
    for requests, keys, heads in [*decodes, (120, 12800, 64), (256, 8192, 64), (4, 120000, 32)]:
        yield selection_case(requests, 1, keys, heads)
    # An engine's CUDA graph knows only the context length. The rival is told the real one.
    for requests, keys in [(1, 33024), (64, 8192)]:
        yield selection_case(requests, new_tokens=1, keys=keys, heads=64, context=163840)


def _deep_gemm() -> ModuleType:
    return rival_module("deep_gemm", "vllm.third_party.deep_gemm")


def selection_case(requests: int, new_tokens: int, keys: int, heads: int, context: int = 0) -> Case:
    tokens, pages = requests * new_tokens, requests * keys // _PAGE
    with torch.device("cuda"):
        paged = torch.empty(pages, _PAGE, _DIM + 4, dtype=torch.uint8)
        k = torch.randn(requests * keys, _DIM, dtype=torch.bfloat16)
        write_index_cache(k, paged, torch.arange(len(k)))
        q = torch.randn(tokens, heads, _DIM).to(torch.float8_e4m3fn)
        weights = torch.randn(tokens, heads)
        table = torch.randperm(pages).int().view(requests, -1)
        ids = torch.arange(requests).repeat_interleave(new_tokens).int()
        counts = torch.arange(keys - new_tokens + 1, keys + 1).repeat(requests).int()
        starts = torch.zeros_like(counts)
        picks = torch.empty(tokens, _TOPK, dtype=torch.int32)
        workspace = torch.zeros(1 << 20, dtype=torch.uint8)

    @cache
    def gathered() -> tuple[torch.Tensor, torch.Tensor]:
        values, scales = index_cache_views(paged)
        rows = values.view(torch.uint8)[table[0]].flatten(0, 1)
        return rows.view(values.dtype), scales[table[0]].flatten()

    @cache
    def schedule() -> torch.Tensor:
        multiprocessors = _deep_gemm().get_num_sms()
        return _deep_gemm().get_paged_mqa_logits_metadata(counts[:, None], _PAGE, multiprocessors)

    def rival() -> torch.Tensor:
        load_vllm_library("_C_stable_libtorch.abi3.so")
        vllm = torch.ops._C
        if new_tokens > 1:
            scores = _deep_gemm().fp8_fp4_mqa_logits(
                (q, None), gathered(), weights, starts, counts, keys
            )
            vllm.top_k_per_row_prefill(
                scores, starts, counts, picks, tokens, *scores.stride(), _TOPK
            )
            return picks
        scores = _deep_gemm().fp8_fp4_paged_mqa_logits(
            (q[:, None], None),
            *(paged[:, :, None], weights, counts[:, None], table, schedule(), keys),
        )
        select = vllm.cooperative_topk if tokens <= _MOST_COOPERATIVE_ROWS else vllm.persistent_topk
        select(scores, counts, picks, workspace, _TOPK, keys)
        return picks

    def check(contender: str, picked: torch.Tensor) -> None:
        last = slice(-_CHECKED_TOKENS, None)
        batch = (q[last], weights[last], paged, table, ids[last], counts[last])
        scores = indexer_scores(*batch, max_keys=keys, backend="reference")
        for found, best in zip(picked[last], scores.topk(_TOPK).indices, strict=True):
            if (share := torch.isin(best, found).float().mean().item()) < _LEAST_AGREEMENT:
                raise AssertionError(f"{contender} is wrong: it found {share:.1%} of the best keys")

    work = f"prefill of {new_tokens}" if new_tokens > 1 else f"decode, batch {requests}"
    room = f" of {context}" if context else ""
    max_keys = max(keys, context)
    whole_table = torch.nn.functional.pad(table, (0, (max_keys - keys) // _PAGE))
    arguments = (q, weights, paged, whole_table, ids, counts, _TOPK)
    return Case(
        name=f"{work}, {keys} keys{room}, {heads} heads",
        ours=lambda: indexer_topk(*arguments, max_keys=max_keys),
        rivals={_RIVAL: rival},
        check=check,
        flops=int(counts[counts > _TOPK].sum()) * heads * _DIM,
        memory_bytes=paged.nbytes + q.nbytes + 4 * tokens * _TOPK,
    )
