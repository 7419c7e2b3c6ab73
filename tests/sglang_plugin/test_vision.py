"""A tiny Qwen2.5-VL with two images through real SGLang, against transformers."""

import base64
import io

import pytest
import torch
from transformers import AutoTokenizer

from tests.cases import qwen2_5_vl as qwen
from tests.sglang_plugin.harness import SglangServer
from tests.support.logprobs import assert_matches, logprob_errors

pytestmark = pytest.mark.slow

FLAGS = ("--mm-attention-backend", "twinhull", "--chunked-prefill-size", 32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen.write_checkpoint(tmp_path_factory.mktemp("qwen"))


def as_png(image):
    file = io.BytesIO()
    image.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def answers(server, folder):
    """In chunks that split both images, then from the cache."""
    prompt = AutoTokenizer.from_pretrained(folder)(qwen.PROMPT)["input_ids"]
    pictures = [[as_png(image) for image in qwen.images()]]
    both = [server.generate([prompt], 8, image_data=pictures)[0] for _ in range(2)]
    for answer in both:
        answer.prompt = qwen.prompt_tokens(folder)
    assert [answer.cached_tokens for answer in both] == [0, len(both[0].prompt) - 1]
    return both


def test_two_ranks_match_transformers(folder):
    with SglangServer(folder, *FLAGS, "--dtype", "float32", "--tp", 2) as server:
        for answer in answers(server, folder):
            assert_matches(answer, qwen.reference(folder, answer))
        assert server.usage() == {("encoder_attention", "reference")}


@pytest.mark.gpu
def test_on_triton_within_twice_transformers_own_float16_error(folder):
    with SglangServer(folder, *FLAGS, "--dtype", "float16", gpu=True) as server:
        for answer in answers(server, folder):
            exact = qwen.reference(folder, answer)
            scored = slice(len(answer.prompt) - 1, None)
            own_error = (qwen.reference(folder, answer, torch.float16) - exact)[scored].abs().max()
            print("error:", logprob_errors(answer, exact).max(), "transformers':", own_error)
            assert_matches(answer, exact, 2 * float(own_error))
        assert server.usage() <= {("encoder_attention", name) for name in ("triton", "hopper")}
        assert server.usage()
