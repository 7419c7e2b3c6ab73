"""GLM-5.3-Flash at its released widths, with random block-fp8 weights.

Only the depth, the number of experts, the vocabulary and the tower are cut. What remains is a
dense linear layer and a sparse layer with experts.
"""

import torch

from testbed.cases import glm53, released_widths
from testbed.cases import glm53_reference as reference
from testbed.cases.released_widths import DEVICE, WRITING_GIB
from testbed.folders import kept_checkpoint
from testbed.gpu_memory import claimed

_KEPT = ("model_type", "dtype", "vocab_size", "eos_token_id", "pad_token_id", "index_kpool")
# transformers' defaults are the released widths.
TEXT_CONFIG = {field: glm53.TEXT_CONFIG[field] for field in _KEPT} | {
    "num_hidden_layers": 2,
    "layer_types": glm53.TEXT_CONFIG["layer_types"][:2],
    "mlp_layer_types": ["dense", "sparse"],
    "hidden_size": 4096,
    "n_routed_experts": 16,
}

_ATTENTION_GAIN = 24  # a mean over 2,048 keys is an eighth of the tiny model's over 32


def checkpoint(block_fp8=True):
    """1 GB, or 1.7 GB with the same weights in bf16."""
    config = glm53.whole_config(TEXT_CONFIG)

    def write(folder):
        with claimed(WRITING_GIB):
            tensors = glm53.random_tensors(config, block_fp8, _ATTENTION_GAIN, DEVICE)
        glm53.write(folder, config, tensors)

    return kept_checkpoint([config, block_fp8, DEVICE], write)


def assert_close(answers, fp8_cache, fp8_inputs):
    folder = checkpoint(block_fp8=False)  # transformers' own fp8 path needs hub kernels
    released_widths.assert_close(
        answers,
        exact=lambda: reference.load(folder),
        coarse=lambda: reference.load(folder, torch.bfloat16, fp8_cache, fp8_inputs),
        gib=8,
    )
