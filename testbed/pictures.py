"""Pictures for the tiny Qwen2.5-VL, and asking an SGLang server about them."""

import base64
import io

import torch
from PIL import Image
from transformers import AutoTokenizer

from testbed.cases import qwen2_5_vl as qwen
from testbed.logprobs import assert_matches, logprob_errors

NEW_TOKENS = 8


def pairs_of_many_sizes():
    """From 16 to 400 patches a picture: the kernels change between short and long segments."""
    sizes = [(56, 56), (112, 112), (112, 224), (168, 168), (84, 280), (280, 280)]
    return [[Image.new("RGB", size, colour) for colour in ("red", "blue")] for size in sizes]


def as_png(image):
    file = io.BytesIO()
    image.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def ask(server, folder, images=None):
    """`check` knows only the answer about the default images."""
    prompt = AutoTokenizer.from_pretrained(folder)(qwen.PROMPT)["input_ids"]
    images = [as_png(image) for image in images or qwen.images()]
    (answer,) = server.generate([prompt], NEW_TOKENS, image_data=[images])
    answer.prompt = qwen.prompt_tokens(folder)  # as the server expands it
    return answer


def check(folder, answer, dtype=torch.float32):
    """Within 1e-3 in float32, else twice transformers' own error. Returns the worst error."""
    exact, tolerance = qwen.reference(folder, answer), 1e-3
    if dtype != torch.float32:
        own_errors = qwen.reference(folder, answer, dtype) - exact
        tolerance = 2 * float(own_errors[len(answer.prompt) - 1 :].abs().max())
    assert_matches(answer, exact, tolerance)
    return float(logprob_errors(answer, exact).max())
