"""What only the GPU kernels promise: graphs, no syncs, 64-bit addresses, and fitting each GPU."""

import re
from collections import defaultdict
from functools import partial

import pytest
import torch

from shared_ops import encoder_attention
from shared_ops.encoder.backends import ENCODER_ATTENTION
from shared_ops.encoder.call import EncoderCall
from shared_ops.encoder.kernels.attention import encoder_attend
from shared_ops.encoder.tuning import split_head
from tests.shared_ops.encoder.problems import assert_attends, random_qkv
from tests.support.ahead_of_time import (
    TRITON_RELEASES,
    UNLIKE_WITHOUT_FP8,
    assert_fit,
    cases,
    compile_launches,
    path_of_triton,
)
from tests.support.attention import offsets
from tests.support.compilation import nothing_compiles
from tests.support.tensors import Guarded, capture_graph, no_host_sync


@pytest.fixture(params=["triton", "hopper"])
def kernel(request, device):
    if reason := ENCODER_ATTENTION.support(device, torch.float16)[request.param]:
        pytest.skip(reason)
    return request.param


@pytest.fixture
def attend(kernel):
    return partial(encoder_attention, backend=kernel)


def test_heads_are_covered_without_padding_to_a_power_of_two():
    assert [split_head(d) for d in (72, 80, 96, 128)] == [(64, 16), (64, 16), (64, 32), (128, 0)]
    assert all(sum(split_head(d)) >= d for d in range(1, 257))


@pytest.mark.parametrize("column", [0, 79], ids=["main", "rest"])
def test_a_huge_value_under_a_logit_above_the_first_keys(device, column):
    """Against a fixed peak its weight is e³⁰, and their product is past float32's range."""
    q, k, v = random_qkv(20, 1, 80, device, torch.bfloat16, keys=400)
    q[:], k[:] = 0, 0
    q[:, 0, 0], k[-1, 0, 0], v[-1, 0, column] = 1, 30, 1e30
    out = encoder_attention(q[None], k[None], v[None], scale=1.0, backend="triton")[0]
    torch.testing.assert_close(out, v[-1:].expand_as(out))


@pytest.mark.slow
def test_many_empty_segments(device):
    lengths = ([0] * 14 + [20]) * 9
    qkv = random_qkv(sum(lengths), 1, 16, device)
    out = encoder_attention(*qkv, offsets(lengths, device), backend="triton")
    assert_attends(out, *qkv, lengths)


def launch_every_tuning():
    for dtype, d, length in [
        (torch.bfloat16, 72, 64),
        (torch.bfloat16, 128, 4096),
        (torch.bfloat16, 256, 4096),
        (torch.float32, 256, 4096),
    ]:
        qkv = random_qkv(length, 1, d, dtype=dtype)
        encoder_attention(*qkv, offsets([length]), backend="triton")
    qkv = random_qkv(1, 1, 64, dtype=torch.bfloat16)
    encoder_attention(*qkv, offsets([1]), window=(64, 64), sinks=torch.zeros(1), backend="triton")


@pytest.mark.slow
@pytest.mark.parametrize("arch", cases(UNLIKE_WITHOUT_FP8))
def test_compiles_within_shared_memory(arch):
    assert_fit(compile_launches(launch_every_tuning, arch), arch)


def launch_every_hopper_tuning():
    for d in (72, 128):
        qkv = random_qkv(1, 1, d, dtype=torch.bfloat16)
        encoder_attention(*qkv, offsets([1]), backend="hopper")
    batch = [x[None] for x in random_qkv(1500, 1, 64)]
    encoder_attention(*batch, window=(64, 64), sinks=torch.zeros(1), backend="hopper")


@pytest.mark.slow
@pytest.mark.parametrize("release", cases(TRITON_RELEASES))
def test_gluon_compiles_under_each_triton(release):
    path = path_of_triton(release)
    assert_fit(compile_launches(launch_every_hopper_tuning, 90, triton_path=path), 90)


def assert_one_swizzle_an_address(kernel):
    swizzles = defaultdict(set)
    descriptors = re.findall(
        r"(?:or.b64|add.s64)\s+%rd\d+, (%rd\d+), (-?\d{19});", kernel.asm["ptx"]
    )
    for address, constant in descriptors:
        swizzles[address].add(int(constant) >> 62)
    assert len(set().union(*swizzles.values())) == 2, "the head was not split"
    assert all(len(modes) == 1 for modes in swizzles.values()), swizzles


def launch_unpipelined_split_heads():
    for d in (80, 73, 159):
        encoder_attention(*random_qkv(1, 1, d), offsets([1]), backend="triton")
    encoder_attention(*random_qkv(1, 1, 80), offsets([1]), window=(9, 9), backend="triton")
    compiled = encoder_attend.device_caches[0][0]
    assert len(compiled) == 6  # for short and long segments, except the widest head and the window
    for kernel in compiled.values():
        assert_one_swizzle_an_address(kernel)


@pytest.mark.slow
def test_no_shared_memory_serves_tiles_of_two_widths():
    """ptxas 12.8 builds a wrong wgmma descriptor there: wrong results, or an illegal access."""
    assert compile_launches(launch_unpipelined_split_heads, 90, triton_path=path_of_triton("3.6"))


def launch_growing_batches(backend):
    def launch(tokens):
        fused = torch.randn(tokens, 3, 3, 72).half().unbind(1)
        for qkv in (fused, [x.contiguous() for x in fused]):
            encoder_attention(*qkv, offsets([tokens]), backend=backend)
            encoder_attention(*(x[None] for x in qkv), backend=backend)
            encoder_attention(*qkv, offsets([tokens]), window=(16, -1), backend=backend)

    launch(2)
    with nothing_compiles():
        for tokens in (1, 3, 16, 17, 128, 129, 4096):
            launch(tokens)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton", "hopper"])
def test_the_first_call_compiles_for_every_later_length(backend):
    """vllm-ascend#14324"""
    launches = compile_launches(launch_growing_batches, 90, backend)
    binaries = {launch.binary for launch in launches if launch.kernel.endswith("encoder_attend")}
    assert len(binaries) == 5  # packed and batched, for short and long segments; and windowed


@pytest.mark.gpu
@pytest.mark.parametrize("d", [64, 72, 80, 128])
@pytest.mark.parametrize(
    "lengths", [[64] * 200 + [16, 32] * 700, [196, 4096, 1024, 64, 2500, 729, 1, 0, 3136]]
)
def test_tower_sized_batches(attend, device, lengths, d):
    qkv = torch.randn(sum(lengths) + 300, 3, 16, d, device=device).bfloat16().unbind(1)
    assert_attends(attend(*qkv, offsets(lengths, device), max_seqlen=max(lengths)), *qkv, lengths)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("d", "window"), [(64, (64, 64)), (80, (-1, 0)), (128, (300, 17)), (80, None)]
)
def test_a_tower_with_sinks_replays_in_a_graph(attend, device, d, window):
    lengths, softmax = (
        [196, 4096, 1, 0, 2500],
        {"window": window, "sinks": torch.randn(16, device=device)},
    )
    qkv = random_qkv(sum(lengths) + 300, 16, d, device, torch.bfloat16, kv_heads=4)
    cu_seqlens = offsets(lengths, device)
    graph, out = capture_graph(lambda: attend(*qkv, cu_seqlens, **softmax))
    softmax["sinks"] += 4
    graph.replay()
    assert_attends(out, *qkv, lengths, **softmax)


@pytest.mark.gpu
@pytest.mark.parametrize("max_seqlen", [64, 1000])
def test_replays_in_a_graph_with_new_offsets_and_never_syncs(attend, device, max_seqlen):
    qkv = random_qkv(1000, 4, 80, device)
    cu_seqlens = offsets([500, 500, 0], device)
    graph, out = capture_graph(lambda: attend(*qkv, cu_seqlens, max_seqlen=max_seqlen))
    cu_seqlens.copy_(offsets([1, 800, 99]))
    qkv[0].normal_()
    with no_host_sync():
        graph.replay()
        eager = attend(*qkv, cu_seqlens, max_seqlen=max_seqlen)
    assert_attends(out, *qkv, [1, 800, 99])
    assert torch.equal(out, eager)


@pytest.mark.gpu
def test_repeated_calls_follow_their_own_tensors(attend, device):
    """From the second call on, the kernel is launched without Triton binding its arguments."""
    for first in range(1, 6):
        qkv, lengths = random_qkv(300, 4, 80, device), [first * 50, 280 - first * 50]
        assert_attends(attend(*qkv, offsets(lengths, device)), *qkv, lengths)


def test_traces_as_one_graph(device):
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(encoder_attention, fullgraph=True, dynamic=True, backend=compiler)
    for lengths in ([5, 9], [20, 3, 7]):
        qkv = random_qkv(sum(lengths), 2, 72, device)
        out = compiled(*qkv, offsets(lengths, device), scale=0.2, max_seqlen=max(lengths))
        assert_attends(out, *qkv, lengths, scale=0.2)
    softmax = {"window": (2, 3), "sinks": torch.randn(2, device=device)}
    assert_attends(compiled(*qkv, offsets(lengths, device), **softmax), *qkv, lengths, **softmax)


@pytest.mark.gpu
@pytest.mark.parametrize("max_seqlen", [64, 1000])
@pytest.mark.xdist_group("gigabytes")
def test_rows_beyond_two_to_the_31_elements(attend, device, max_seqlen):
    tokens = 2**31 // (16 * 80) + 1000
    x = torch.empty(tokens, 16, 80, dtype=torch.bfloat16, device=device).normal_()
    lengths = [64] * ((tokens - 300) // 64)
    lengths.append(tokens - sum(lengths))
    out = attend(x, x, x, offsets(lengths, device), max_seqlen=max_seqlen)
    last = x[-lengths[-1] :]
    assert_attends(out[-lengths[-1] :], last, last, last, lengths[-1:])


class NotOnTheHost(torch.Tensor):
    """So that the interpreter's offsets go unchecked, as a GPU's do."""

    is_cpu = False


@pytest.mark.parametrize("max_seqlen", [64, 1000])
@pytest.mark.parametrize("side", ["queries", "keys"])
@pytest.mark.parametrize(
    "values", [[0, 50, 20, 70], [35, 35], [0, 2**31 - 1], [-900, 50], [0, 70, 0, 70]], ids=str
)
def test_malformed_offsets_on_the_device_give_nan(kernel, device, values, side, max_seqlen):
    inputs = [Guarded.holding(x) for x in random_qkv(70, 1, 72, device)]
    out = Guarded.holding(torch.zeros_like(inputs[0].tensor))
    bad = torch.tensor(values, dtype=torch.int32, device=device)
    both = (bad, bad * 0) if side == "queries" else (bad * 0, bad)
    both = [x.as_subclass(NotOnTheHost) for x in both]
    attend = ENCODER_ATTENTION.select(kernel, device, torch.float16)
    attend(EncoderCall(*(x.tensor for x in inputs), out.tensor, *both, max_seqlen, 0.1))
    out.assert_intact()
    assert out.tensor.isnan().all()
