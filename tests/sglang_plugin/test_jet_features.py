"""Jet-Nemotron in SGLang with LoRA adapters, and with weights quantized as they load."""

import pytest

from testbed.cases import jet_nemotron as jet
from testbed.cases.jet_adapters import write_adapters
from testbed.sglang_interpreted import InterpretedServer
from testbed.sglang_server import SglangServer
from tests.support.tensors import needs_hopper

pytestmark = pytest.mark.slow

LOG_EVERY_STEP = ("--decode-log-interval", 1)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_two_adapters_and_the_base_model_in_one_batch(tmp_path, gpu):
    merged = write_adapters(tmp_path)
    every, some, refused = (tmp_path / name for name in ("every", "some", "refused"))
    flags = ("--lora-paths", f"every={every}", f"some={some}", "--admin-api-key", "test")
    flags += LOG_EVERY_STEP if gpu else ("--dtype", "float32", "--skip-server-warmup")
    with SglangServer(jet.TINY, *flags, gpu=gpu, stock=True) as server:
        reply = server.request("/load_lora_adapter", {"lora_name": "no", "lora_path": str(refused)})
        assert (reply.status_code, "w2" in reply.text) == (400, True)
        prompts, adapters = [jet.PROMPTS[-1]] * 3, ["every", "some", None]
        answers = server.generate(prompts, jet.NEW_TOKENS, True, lora_path=adapters)
        assert server.usage() == {("jet_core", "triton" if gpu else "reference")}
        assert server.replayed_graphs() == gpu
    jet.assert_each_follows_its_own(answers, merged)
    if not gpu:
        for answer, folder in zip(answers, merged, strict=True):
            jet.assert_follows_the_formulas([answer], folder)


def test_fp8_weights_on_the_cpu():
    with InterpretedServer(jet.TINY, "--quantization", "fp8", "--skip-server-warmup") as server:
        answers = server.generate(jet.PROMPTS[-2:], jet.NEW_TOKENS, True)
        assert server.usage() == {("jet_core", "reference")}
    print("error:", jet.assert_reproduces_in_fp8(answers, jet.TINY, "cpu"))


@pytest.mark.gpu
@needs_hopper
def test_fp8_weights_at_the_2bs_widths(tmp_path):
    folder = jet.write_2b_widths(tmp_path)
    flags = ("--quantization", "fp8", *LOG_EVERY_STEP)
    env = {"USE_TRITON_W8A8_FP8_KERNEL": "1"}  # needs no compiled library
    with SglangServer(folder, *flags, gpu=True, stock=True, env=env) as server:
        answers = server.generate(jet.WIDE_PROMPTS, jet.NEW_TOKENS, True)
        assert server.usage() == {("jet_core", "hopper")}  # the fused MLP takes 16-bit weights
        assert server.replayed_graphs()
    print("error:", jet.assert_reproduces_in_fp8(answers, folder, "cuda"))
