"""Encoder attention beside FlashAttention 2 and 3 and cuDNN, at 16 heads in bf16."""

import os
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness import Case, MissingRival, assert_near
from benchmarks.rivals import load_vllm_library
from shared_ops import encoder_attention
from testbed import older_gpu

HEADS = 16
SHAPES = {
    "windows 256 × 64, d 80": ([64] * 256, 80),
    "images 4 × 4096, d 80": ([4096] * 4, 80),
    "images 16 × 1024, d 72": ([1024] * 16, 72),
    "images 16 × 1024, d 64": ([1024] * 16, 64),
    "ragged, d 72": ([196, 4096, 1024, 64, 2500, 729, 576, 3136], 72),
    "ragged windows, d 80": (([64] * 5 + [48]) * 48, 80),
    "one image and 192 windows, d 80": ([4096] + [64] * 192, 80),
    "images 2 × 4096, d 128": ([4096] * 2, 128),
}
# At a fixed window, ten times the length must take ten times as long.
WINDOW, WINDOWED_LENGTHS = (64, 64), (16_384, 163_840)


def cases() -> Iterator[Case]:
    for name, (lengths, head_size) in SHAPES.items():
        yield segments_case(name, lengths, head_size)
    for length in WINDOWED_LENGTHS:
        yield segments_case(
            f"sliding window ±{WINDOW[0]}, 1 × {length}, d 80", [length], 80, WINDOW
        )


def segments_case(
    name: str, lengths: list[int], head_size: int, window: tuple[int, int] | None = None
) -> Case:
    shape = (sum(lengths), HEADS, head_size)
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")
    longest = max(lengths)
    expected = encoder_attention(
        q.float(), k.float(), v.float(), offsets, window=window, backend="reference"
    )
    left, right = window or (-1, -1)
    keys_seen = left + right + 1 if window else longest
    # Left out where there is none, so that `--before` can time a checkout without windows.
    windowed: dict[str, Any] = {"window": window} if window else {}

    def flash_attention_2() -> torch.Tensor:
        sides = {"window_size_left": left, "window_size_right": right} if window else {}
        return torch.ops.aten._flash_attention_forward(
            q, k, v, offsets, offsets, longest, longest, 0.0, False, False, **sides
        )[0]

    def flash_attention_3() -> torch.Tensor:
        load_vllm_library("vllm_flash_attn/_vllm_fa3_C.abi3.so")
        forward = torch.ops._vllm_fa3_C.fwd.default
        given = {
            "q": q, "k": k, "v": v, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets,
            "max_seqlen_q": longest, "max_seqlen_k": longest, "softmax_scale": head_size**-0.5,
            "is_causal": False, "window_size_left": left, "window_size_right": right,
            "softcap": 0.0, "is_rotary_interleaved": True, "num_splits": 1, "sm_margin": 0,
            "cp_world_size": 1, "cp_rank": 0,
        }  # fmt: skip
        return forward(*(given.get(argument.name) for argument in forward._schema.arguments))[0]

    def cudnn() -> torch.Tensor:
        if window or min(lengths) != longest:
            raise MissingRival("PyTorch gives it equal segments only, and no window")
        if older_gpu.VARIABLE in os.environ:
            raise MissingRival("it would run Hopper's own kernels")
        batched = (x.unflatten(0, (-1, longest)).transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(*batched).transpose(1, 2)

    return Case(
        name=name,
        ours=lambda: encoder_attention(q, k, v, offsets, max_seqlen=longest, **windowed),
        rivals={
            "FlashAttention 3": flash_attention_3,
            "cuDNN": cudnn,
            "FlashAttention 2": flash_attention_2,
        },
        check=lambda contender, out: assert_near(contender, out.reshape(shape), expected, 1e-2),
        flops=4 * HEADS * head_size * sum(length * min(length, keys_seen) for length in lengths),
        memory_bytes=4 * q.nbytes,
    )
