"""DeepSeek V4's released configs, and V4-Flash at its widths and in its weight formats.

Only the depth, the number of experts and the vocabulary are cut. One layer of each ratio remains.
"""

import json
from pathlib import Path

import torch

from testbed.cases import deepseek_v4_reference as reference
from testbed.cases import released_widths
from testbed.cases.deepseek_v4_weights import quantized_config, random_tensors
from testbed.cases.released_widths import DEVICE, WRITING_GIB
from testbed.cases.sparse_mla import VOCAB_SIZE
from testbed.cases.sparse_mla_weights import write_checkpoint
from testbed.folders import kept_checkpoint
from testbed.gpu_memory import claimed

DATA = Path(__file__).parents[1] / "data" / "deepseek_v4"
RELEASES = ("DeepSeek-V4-Flash", "DeepSeek-V4-Pro", "DeepSeek-V4-Flash-FP8")

_CUT = {
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 2,
    "n_routed_experts": 8,
    "vocab_size": VOCAB_SIZE,
}
_ATTENTION_GAIN = 16  # a mean over 640 rows is smaller than the tiny model's


def released_config(release):
    return json.loads((DATA / f"{release}.json").read_text())


def checkpoint(experts="fp4"):
    """`experts` is None for the same values in 16 bits, which the reference reads."""
    config = released_config("DeepSeek-V4-Flash") | _CUT
    del config["quantization_config"], config["expert_dtype"]

    def write(folder):
        with claimed(WRITING_GIB):
            tensors = random_tensors(config, experts, _ATTENTION_GAIN, DEVICE)
        write_checkpoint(folder, quantized_config(config, experts), tensors, VOCAB_SIZE)

    return kept_checkpoint([config, experts, DEVICE], write)


def assert_close(answers, **rounding):
    """`rounding` goes to `with_engine_rounding`."""
    folder, rounded = checkpoint(None), reference.with_engine_rounding
    released_widths.assert_close(
        answers,
        exact=lambda: rounded(reference.load(folder)),
        coarse=lambda: rounded(reference.load(folder, torch.bfloat16), **rounding),
        gib=8,
    )
