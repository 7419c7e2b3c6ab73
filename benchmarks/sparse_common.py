"""What the sparse MLA suites share: inputs, the rivals and the result check."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.harness import Call, MissingRival, assert_near
from benchmarks.rivals import load_vllm_library, rival_module
from shared_ops import sparse_mla_attention, write_mla_cache
from shared_ops.formats import FP8_DSV4, PLAIN, format_named
from shared_ops.runtime.arithmetic import round_up

_CHECKED_TOKENS = 32


def random_values(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def filled_cache(rows: int, page_size: int, kv_format: str, width: int = 512) -> torch.Tensor:
    """Each page is padded to a multiple of 576 bytes for V4, as the engines do."""
    if kv_format == PLAIN.name:
        return random_values(rows // page_size, page_size, width)
    size = page_size * format_named(kv_format).row_bytes(width, torch.bfloat16)
    stride = round_up(size, 576) if kv_format == FP8_DSV4.name else size
    memory = torch.empty(rows // page_size, stride, dtype=torch.uint8, device="cuda")
    kv, values = memory[:, :size].unflatten(1, (page_size, -1)), random_values(rows, width)
    slots = torch.arange(rows, device="cuda")
    write_mla_cache(values[:, :512], values[:, 512:], kv, slots, kv_format=kv_format)
    return kv


def flashmla() -> Any:
    load_vllm_library("_flashmla_C.abi3.so")
    return torch.ops._flashmla_C


def bf16_rivals(q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor) -> dict[str, Call]:
    """`kv` is [rows, 1, d], and `indices` [tokens, 1, topk] with any padding at the end."""
    _, heads, width = q.shape
    scale = width**-0.5
    lengths = (indices[:, 0] >= 0).sum(1, dtype=torch.int32)

    def flash() -> Any:
        return flashmla().sparse_prefill_fwd(q, kv, indices, scale, 512, None, None, None)

    def sglang() -> Any:
        if width != 576 or heads > 64:
            raise MissingRival("it takes 576 values a row and up to 64 heads")
        module = rival_module("sglang.kernels.ops.attention.dsa.triton_sparse_mla_prefill")
        return module.sparse_mla_prefill(q, kv, indices, scale, topk_length=lengths)

    def vllm() -> Any:
        module = rival_module("vllm.v1.attention.ops.xpu_mla_sparse")
        return module.triton_bf16_mla_sparse_interface(q, kv, indices, scale, 512, width - 512)

    return {"FlashMLA": flash, "SGLang Triton": sglang, "vLLM Triton": vllm}


def flashmla_decode(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    scale: float,
    extra_kv: torch.Tensor | None = None,
    extra_indices: torch.Tensor | None = None,
) -> Call:
    """Over fp8 pages. It takes 64 or 128 heads: neither that padding nor its schedule is timed."""
    padded = torch.nn.functional.pad(q, (0, 0, 0, max(0, 64 - q.shape[1])))[:, None]
    extra_kv = None if extra_kv is None else extra_kv[:, :, None]
    schedule = [None, None]

    def call() -> Any:
        out, _, *schedule[:] = flashmla().sparse_decode_fwd(
            padded, kv[:, :, None], indices, None, None, *schedule,
            extra_kv, extra_indices, None, 512, scale, None, False,
        )  # fmt: skip
        return out

    return call


def result_check(
    q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor, kv_format: str = "plain"
) -> Callable[[str, Any], None]:
    """Compares tokens from all over the batch with the reference backend."""
    tokens, heads, width = q.shape
    some = torch.linspace(0, tokens - 1, min(tokens, _CHECKED_TOKENS), device=q.device).long()
    expected, _, _ = sparse_mla_attention(
        q[some], kv, indices[some], width**-0.5, kv_format=kv_format, backend="reference"
    )

    def check(contender: str, result: Any) -> None:
        out = result if isinstance(result, torch.Tensor) else result[0]
        assert_near(contender, out.view(tokens, -1, 512)[some, :heads], expected, 1e-2)

    return check
