"""What transformers answers for the tiny GLM-5.3-Flash checkpoint.

As in `sparse_mla_reference`, its indexer is rounded to fp8, and no prompt meets a near-tie.
"""

from functools import cache

import numpy as np
import torch
from PIL import Image
from transformers import AutoProcessor, Glm5NextForConditionalGeneration

from testbed import logprobs
from testbed.cases import sparse_mla_reference as sparse
from testbed.cases.glm53 import PICTURE, checkpoint

NEW_TOKENS = 8
# Past a page; passing it while decoding; passing top-k while decoding; within the first pool.
PROMPT_LENGTHS = (300, 252, 31, 2, 1)
OPERATORS = {
    *("gated_pool", "pools_to_tokens", "write_index_cache", "indexer_topk"),
    *("sparse_mla_attention", "mhc_pre", "mhc_post"),
}
WORDS = "w5 w6 w7"  # before the picture


def load(folder, dtype=torch.float32, fp8_cache=False, fp8_inputs=False):
    loaded = Glm5NextForConditionalGeneration.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    return sparse.with_engine_rounding(loaded, fp8_cache, fp8_inputs)


@cache
def model(dtype=torch.float32, fp8_cache=False):
    return load(checkpoint(), dtype, fp8_cache)


def without(part):
    """The model as an engine would compute it that left out one of `PARTS`."""
    loaded = load(checkpoint())
    where, attribute, value = PARTS[part]
    for name, module in loaded.model.language_model.named_modules():
        if name.endswith(where) and hasattr(module, attribute):
            setattr(module, attribute, value(getattr(module, attribute)))
    return loaded


PARTS = {
    "the dense layer's clamp": ("mlp", "swiglu_limit", lambda _: torch.inf),
    "the experts' clamp": (".experts", "swiglu_limit", lambda _: torch.inf),
    "the shared expert's clamp": ("shared_experts", "swiglu_limit", lambda _: torch.inf),
    "the position bias": (
        "indexer",
        "index_kpool_compress_ape",
        lambda x: torch.nn.Parameter(0 * x),
    ),
    "the open pool": ("indexer", "index_kpool_always_select_tail", lambda _: False),
    "top-k": ("indexer", "index_topk", lambda _: 8192),
    "the gated norm's eps": ("o_norm", "variance_epsilon", lambda _: 1e-5),
}


@cache
def prompts():
    """Each but the first begins as the first does."""
    longest = sparse.settled_prompt(model(), PROMPT_LENGTHS[0], NEW_TOKENS)
    others = (
        sparse.settled_prompt(model(), n, NEW_TOKENS, longest[:n]) for n in PROMPT_LENGTHS[1:]
    )
    return [longest, *others]


@cache
def _exact(tokens):
    return logprobs.reference_logprobs(model(), tokens)


def assert_matches(answer):
    """For float32 answers to `prompts`, or to their beginnings if only one token is asked for."""
    logprobs.assert_matches(answer, _exact(tuple(answer.sequence)), 1e-3)


def assert_close(answers, dtype=torch.bfloat16, fp8_cache=False):
    """For coarser arithmetic, where pools do swap: at most 1.5 times transformers' own error."""
    models = model(), model(dtype, fp8_cache), without("top-k")
    references = ([logprobs.reference_logprobs(m, a.sequence) for a in answers] for m in models)
    sparse.assert_within_bound(answers, *references)


def picture():
    """24 tokens, at a size that needs no resizing. With `WORDS` it stays below top-k."""
    pixels = np.random.default_rng(0).integers(256, size=(112, 168, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


@cache
def picture_inputs():
    processor = AutoProcessor.from_pretrained(checkpoint())
    return processor(text=[WORDS + PICTURE], images=[picture()], return_tensors="pt")


def assert_matches_with_picture(answer):
    """For a float32 answer of at most 6 tokens to `WORDS` and `picture`."""
    inputs = picture_inputs()
    assert answer.prompt == inputs["input_ids"][0].tolist(), "the engine built another prompt"
    seen = {name: inputs[name].to(model().device) for name in ("pixel_values", "image_grid_thw")}
    logprobs.assert_matches(answer, logprobs.reference_logprobs(model(), answer.sequence, **seen))
