"""Jet-Nemotron through real SGLang on a GPU, with decode steps in CUDA graphs."""

import pytest

from testbed.cases import jet_nemotron as jet
from testbed.sglang_server import SglangServer
from tests.sglang_plugin.test_jet import answer_after_prefix_hit, answers_alone, answers_together
from tests.support.tensors import needs_hopper

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

LOG_EVERY_STEP = ("--decode-log-interval", 1)
IN_CHUNKS = ("--chunked-prefill-size", 64, *LOG_EVERY_STEP)


@needs_hopper
def test_the_2bs_widths_on_the_stock_platform(tmp_path):
    folder = jet.write_2b_widths(tmp_path)
    flags = ("--skip-server-warmup", *LOG_EVERY_STEP)
    with SglangServer(folder, *flags, gpu=True, stock=True) as server:
        at_start = server.kernels()
        answers = server.generate(jet.WIDE_PROMPTS, jet.NEW_TOKENS, True)
        answers += server.generate([answers[-1].sequence], jet.NEW_TOKENS)
        assert answers[-1].cached_tokens >= len(jet.WIDE_PROMPTS[-1])
        assert server.usage() == {("jet_core", "hopper"), ("fused_swiglu", "hopper")}
        assert server.replayed_graphs()
        assert at_start
        assert server.kernels() == at_start
    print("error:", jet.assert_reproduces_in_bf16(answers, folder, "cuda"))


def test_overlapped_in_chunks_on_the_stock_platform():
    flags = ("--dtype", "bfloat16", "--disable-radix-cache", *IN_CHUNKS)
    with SglangServer(jet.TINY, *flags, gpu=True, stock=True) as server:
        answers = answers_alone(server) + answers_together(server)
        assert server.usage() == {("jet_core", "triton")}
        assert server.replayed_graphs()
    print("error:", jet.assert_reproduces_in_bf16(answers))


def test_the_reference_runs_without_graphs_on_the_stock_platform():
    flags, env = ("--dtype", "bfloat16", *IN_CHUNKS), {"TWINHULL_BACKEND": "reference"}
    with SglangServer(jet.TINY, *flags, gpu=True, stock=True, env=env) as server:
        answers = [*answers_together(server), answer_after_prefix_hit(server)]
        assert server.usage() == {("jet_core", "reference")}
    print("error:", jet.assert_reproduces_in_bf16(answers))


def test_float32_on_the_twinhull_platform():
    with SglangServer(jet.TINY, "--dtype", "float32", *IN_CHUNKS, gpu=True) as server:
        answers = [*answers_alone(server), *answers_together(server)]
        print("error:", jet.assert_reproduces([*answers, answer_after_prefix_hit(server)]))
        assert server.usage() == {("jet_core", "triton")}
        assert server.replayed_graphs()
