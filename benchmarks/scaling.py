"""Each operator at a usual size, and then at ten times its context or its batch."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.encoder import segments_case
from benchmarks.harness import Case
from benchmarks.indexer import selection_case
from benchmarks.jet_kernels import JET_2B, fused_decode_case, recurrence_case
from benchmarks.sparse_decode import decode_case


def cases() -> Iterator[Case]:
    for batch, context in ((32, 16384), (32, 163840), (320, 16384)):
        name = f"sparse MLA decode, batch {batch}, {context} rows"
        yield _alone(decode_case(batch, 16, "plain", context), name)
    for sizes in ((1, 1024, 32768), (1, 1024, 327680), (16, 1, 32768), (160, 1, 32768)):
        yield _alone(case := selection_case(*sizes, heads=64), f"indexer {case.name}")
    for length in (8192, 81920):
        yield _alone(recurrence_case(JET_2B, 1, length))
    for batch in (128, 1280):
        yield _alone(fused_decode_case(JET_2B, batch))
    for segments, length in ((8, 2048), (80, 2048), (8, 20480)):
        yield _alone(segments_case(f"encoder {segments} × {length}, d 80", [length] * segments, 80))


def _alone(case: Case, name: str | None = None) -> Case:
    return replace(case, name=name or case.name, rivals={})
