"""DeepSeek V4's released configs, and V4-Flash at its widths and in its weight formats.

Only the depth, the number of experts and the vocabulary are cut. One layer of each ratio remains.
"""

import gc
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from testbed.cases import deepseek_v4_reference as reference
from testbed.cases import sparse_mla_released
from testbed.cases.deepseek_v4_weights import quantized_config, random_tensors
from testbed.cases.sparse_mla import VOCAB_SIZE, folder_of
from testbed.logprobs import reference_logprobs

DATA = Path(__file__).parents[1] / "data" / "deepseek_v4"
RELEASES = ("DeepSeek-V4-Flash", "DeepSeek-V4-Pro", "DeepSeek-V4-Flash-FP8")

ask = sparse_mla_released.ask  # 512 entries stand for 2,048 tokens, so the same prompts serve

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_CUT = {
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 2,
    "n_routed_experts": 8,
    "vocab_size": VOCAB_SIZE,
}
_ATTENTION_GAIN = 16  # a mean over 640 rows is smaller than the tiny model's
_JUDGED = 1024  # only late tokens leave out enough entries for the selection to show


def released_config(release):
    return json.loads((DATA / f"{release}.json").read_text())


@cache
def checkpoint(experts="fp4"):
    """`experts` is None for the same values in 16 bits, which the reference reads."""
    config = released_config("DeepSeek-V4-Flash") | _CUT
    del config["quantization_config"], config["expert_dtype"]
    tensors = random_tensors(config, experts, _ATTENTION_GAIN, _DEVICE)
    torch.cuda.empty_cache()
    return folder_of(quantized_config(config, experts), tensors)


def assert_close(answers, **rounding):
    """Prefill and decode are judged apart. `rounding` goes to `with_engine_rounding`."""
    exact = _logprobs(answers, torch.float32, {})
    coarse = _logprobs(answers, torch.bfloat16, rounding)
    dense = _logprobs(answers, torch.float32, {}, index_topk=reference.EVERY_KEY)
    prefilled = [
        replace(a, tokens=[], logprobs=[], prompt_logprobs=a.prompt_logprobs[-_JUDGED:])
        for a in answers
    ]
    decoded = [replace(answer, prompt_logprobs=None) for answer in answers]
    for judged in (prefilled, decoded):
        reference.assert_within_bound(judged, exact, coarse, dense)


def _logprobs(answers, dtype, rounding, **changes):
    """Takes about 30 GB of the GPU in float32, mostly for the attention's scores."""
    loaded = reference.load(checkpoint(None), dtype, **changes)
    model = reference.with_engine_rounding(loaded, **rounding)
    tables = [reference_logprobs(model, answer.sequence) for answer in answers]
    del loaded, model
    gc.collect()
    torch.cuda.empty_cache()
    return tables
