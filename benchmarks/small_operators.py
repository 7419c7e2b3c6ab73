"""The operators that have no rival here. In eager mode, their host time is what counts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.harness import Case, assert_near
from benchmarks.jet_kernels import TAPS, TOLERANCE, random_values, sequence_batch
from shared_ops import (
    dynamic_conv,
    gated_rms_norm,
    positions_to_slots,
    quantize_index_queries,
    write_index_cache,
    write_mla_cache,
)

TOKENS, PAGE, TOPK = 64, 64, 2048


def cases() -> Iterator[Case]:
    with torch.device("cuda"):
        slots = torch.randperm(TOKENS * PAGE)[:TOKENS]
        table = torch.randperm(TOKENS * 256).int().view(TOKENS, -1)
        positions = torch.randint(256 * PAGE, (TOKENS, TOPK)).int()
        kv, keys = (torch.zeros(TOKENS, PAGE, width, dtype=torch.uint8) for width in (656, 132))
    cu_seqlens, ids, has_state, _ = sequence_batch(TOKENS, 1)
    batch = {"cu_seqlens": cu_seqlens, "state_slots": ids, "has_state": has_state}

    def per_token(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
        return [random_values(TOKENS, *shape) for shape in shapes]

    yield _case(write_mla_cache, *per_token((512,), (64,)), kv, slots, kv_format="fp8_ds_mla")
    yield _case(positions_to_slots, positions, table, ids, PAGE)
    yield _case(write_index_cache, *per_token((128,)), keys, slots)
    yield _case(quantize_index_queries, *per_token((64, 128), (64,)))
    x, features, windows, heads, gate = per_token((3072,), (384,), (3072, 3), (12, 256), (12, 256))
    generator = random_values(3072 * TAPS, 384) / 20, random_values(3072 * TAPS)
    yield _case(dynamic_conv, x, features, *generator, windows, **batch)
    yield _case(gated_rms_norm, heads, gate, random_values(256))


def _case(operator: Callable[..., Any], *args: Any, **options: Any) -> Case:
    copies = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
    expected = _tensors(operator(*copies, **options, backend="reference"), *copies)

    def check(contender: str, result: Any) -> None:
        """The arguments too, since a cache is written in place."""
        for actual, wanted in zip(_tensors(result, *args), expected, strict=True):
            assert_near(contender, actual, wanted, TOLERANCE)

    return Case(
        name=f"`{operator.__name__}`",
        ours=lambda: operator(*args, **options),
        rivals={},
        check=check,
        memory_bytes=sum(x.nbytes for x in expected if x.dtype != torch.uint8),
    )


def _tensors(result: Any, *args: Any) -> list[torch.Tensor]:
    results = result if isinstance(result, tuple) else (result,)
    return [value for value in (*results, *args) if isinstance(value, torch.Tensor)]
