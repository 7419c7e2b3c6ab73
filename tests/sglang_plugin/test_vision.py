"""A tiny Qwen2.5-VL with two images through real SGLang, against transformers."""

import pytest
import torch

from testbed import pictures
from testbed.cases import qwen2_5_vl as qwen
from testbed.sglang_server import SglangServer

pytestmark = pytest.mark.slow

FLAGS = ("--mm-attention-backend", "twinhull", "--chunked-prefill-size", 32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen.write_checkpoint(tmp_path_factory.mktemp("qwen"))


def answers(server, folder):
    """In chunks that split both images, then from the cache."""
    first, second = (pictures.ask(server, folder) for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, len(first.prompt) - 1)
    return first, second


def test_two_ranks_match_transformers(folder):
    with SglangServer(folder, *FLAGS, "--dtype", "float32", "--tp", 2) as server:
        for answer in answers(server, folder):
            pictures.check(folder, answer)
        assert server.usage() == {("encoder_attention", "reference")}
        for pair in pictures.pairs_of_many_sizes()[::5]:
            assert pictures.ask(server, folder, pair).tokens
        images = [pictures.as_png(image) for image in qwen.images()]
        with pytest.raises(RuntimeError, match=r"400.*more media placeholders"):
            server.post("/generate", text=qwen.PROMPT + "<|image_pad|>", image_data=images)
        overrides = {"embed_override_token_id": 5, "query_embed_overrides": [[0.1] * 128]}
        with pytest.raises(RuntimeError, match=r"400.*would ignore input_embeds"):
            server.post("/v1/score", query=[5], items=[[6]], label_token_ids=[1], **overrides)


@pytest.mark.gpu
def test_on_stock_cuda_no_picture_waits_for_a_compilation(folder):
    flags = (*FLAGS, "--dtype", "float16", "--attention-backend", "triton", "--skip-server-warmup")
    flags += ("--cuda-graph-backend-decode", "disabled", "--cuda-graph-backend-prefill", "disabled")
    with SglangServer(folder, *flags, gpu=True, stock=True) as server:
        compiled = server.kernels()
        assert compiled
        for answer in answers(server, folder):
            print("error:", pictures.check(folder, answer, torch.float16))
        for pair in pictures.pairs_of_many_sizes():
            pictures.ask(server, folder, pair)
        assert server.kernels() == compiled
        assert set() < server.usage() <= {("encoder_attention", x) for x in ("triton", "hopper")}
