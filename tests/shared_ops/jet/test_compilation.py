"""The kernels compile for every supported GPU, fit its shared memory, and compile once."""

from itertools import product

import pytest
import torch

from shared_ops.jet import project_token
from tests.shared_ops.jet.problems import JET_2B, JET_4B, KINDS, Core
from tests.shared_ops.jet.test_lone_token import projection
from tests.support.ahead_of_time import (
    TRITON_RELEASES,
    UNLIKE_WITHOUT_FP8,
    assert_fit,
    cases,
    compile_launches,
    path_of_triton,
)
from tests.support.compilation import nothing_compiles

pytestmark = pytest.mark.slow
DECODE, MIXED = [1, 1], [1, 5]
LATER = [[], [1], [3], [16], [17], [1] * 16, [1] * 17, [1, 200, 7], [2] * 40]
SHAPES = {
    "2B": JET_2B,
    "4B, 16-bit state": JET_4B | {"state_dtype": torch.bfloat16},
    "2B, float16": JET_2B | {"dtype": torch.float16},
    "float32": {"key_dim": 128, "value_dim": 64, "features": 128},
    "widest": {"key_dim": 512, "value_dim": 64, "features": 512, "taps": 16, "dtype": torch.half},
}


def run_layer(shape, backend="triton"):
    for lengths in (DECODE, MIXED):
        Core(lengths=lengths, ages_first=True, **SHAPES[shape], device="cpu").run(backend)
    project_token(**projection(1536, 8, "cpu", gated=True), backend=backend)


def run_batches(backend, first):
    """After each operator's `first` batch, the others must find all their kernels compiled."""
    sizes = {"key_dim": 64, "value_dim": 64, "features": 128, "dtype": torch.bfloat16}
    for kind in KINDS:
        kind(lengths=first, **sizes, device="cpu").run(backend)
    with nothing_compiles():
        for kind, lengths in product(KINDS, LATER):
            problem = kind(lengths=lengths, **sizes, device="cpu")
            shifted = (torch.cat([x[:1], x])[1:] for x in problem.batch[:3])  # as engines slice
            problem.batch = type(problem.batch)(*shifted, num_decodes=int(len(lengths) > 2))
            problem.run(backend)


@pytest.mark.parametrize(
    ("arch", "shape"),
    cases(UNLIKE_WITHOUT_FP8, "2B")
    + [pytest.param(86, shape, marks=pytest.mark.exhaustive) for shape in SHAPES if shape != "2B"],
)
def test_a_layer_fits(arch, shape):
    """sglang#36507: tiles tuned on an H100 overflowed the smaller GPUs' shared memory."""
    assert_fit(compile_launches(run_layer, arch, shape), arch)


@pytest.mark.parametrize(
    ("release", "shape"),
    [
        *cases(TRITON_RELEASES, "2B"),
        pytest.param("3.8", "4B, 16-bit state", marks=pytest.mark.exhaustive),
    ],
)
def test_the_hopper_kernels_compile(release, shape):
    launches = compile_launches(run_layer, 90, shape, "hopper", triton_path=path_of_triton(release))
    assert_fit(launches, 90)
    kernels = {launch.kernel for launch in launches}
    assert {"hopper_convolve", "hopper_prepare_chunks", "hopper_scan_chunks"} <= kernels


@pytest.mark.parametrize(
    ("backend", "arch", "first"), [("triton", 80, MIXED), ("hopper", 90, DECODE)], ids=str
)
def test_the_first_call_compiles_for_every_later_batch(backend, arch, first):
    """vllm-ascend#14324"""
    assert compile_launches(run_batches, arch, backend, first)
