"""GLM-5.3-Flash at its released widths, with random block-fp8 weights.

Only the depth, the number of experts, the vocabulary and the tower are cut. What remains is a
dense linear layer and a sparse layer with experts. Ask with `sparse_mla_released.ask`.
"""

import gc
from dataclasses import replace
from functools import cache

import torch
from transformers import DynamicCache

from testbed.cases import glm53
from testbed.cases import glm53_reference as reference
from testbed.cases.sparse_mla_reference import assert_within_bound

_KEPT = ("model_type", "dtype", "vocab_size", "eos_token_id", "pad_token_id", "index_kpool")
# transformers' defaults are the released widths.
TEXT_CONFIG = {field: glm53.TEXT_CONFIG[field] for field in _KEPT} | {
    "num_hidden_layers": 2,
    "layer_types": glm53.TEXT_CONFIG["layer_types"][:2],
    "mlp_layer_types": ["dense", "sparse"],
    "hidden_size": 4096,
    "n_routed_experts": 16,
}

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_ATTENTION_GAIN = 24  # a mean over 2,048 keys is an eighth of the tiny model's over 32
_JUDGED = 1024  # only late tokens leave out enough keys for the selection to show
_CHUNK = 512  # of the reference, whose linear attention would otherwise take 30 GB


@cache
def checkpoint(block_fp8=True):
    """1 GB, or 1.7 GB with the same weights in bf16."""
    config = glm53.whole_config(TEXT_CONFIG)
    return glm53.folder_of(
        config, glm53.random_tensors(config, block_fp8, _ATTENTION_GAIN, _DEVICE)
    )


def assert_close(answers, fp8_cache, fp8_inputs):
    """Prefill and decode are judged apart, so that neither hides in the other's mean."""
    folder = checkpoint(block_fp8=False)  # transformers' own fp8 path needs hub kernels
    exact = logprobs_in_chunks(reference.load(folder), answers)
    coarse = logprobs_in_chunks(
        reference.load(folder, torch.bfloat16, fp8_cache, fp8_inputs), answers
    )
    dense = logprobs_in_chunks(reference.without("top-k", reference.load(folder)), answers)
    gc.collect()
    torch.cuda.empty_cache()
    prefilled = [
        replace(a, tokens=[], logprobs=[], prompt_logprobs=a.prompt_logprobs[-_JUDGED:])
        for a in answers
    ]
    decoded = [replace(answer, prompt_logprobs=None) for answer in answers]
    for judged in (prefilled, decoded):
        assert_within_bound(judged, exact, coarse, dense)


@torch.no_grad()
def logprobs_in_chunks(model, answers, chunk=_CHUNK):
    tables = []
    for answer in answers:
        kept = DynamicCache(config=model.config.text_config)
        chunks = torch.tensor([answer.sequence], device=_DEVICE).split(chunk, 1)
        logits = [model(ids, past_key_values=kept, use_cache=True).logits[0] for ids in chunks]
        tables.append(torch.cat(logits).float().log_softmax(-1).cpu())
    return tables
