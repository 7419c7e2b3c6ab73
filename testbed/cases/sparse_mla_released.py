"""DeepSeek V3.2 and GLM-5.2-FP8 at their released widths, with random block-fp8 weights.

Only the depth, the number of experts and the vocabulary are cut. What remains is the last dense
layer, the first layer of experts (which in GLM shares a top-k) and the MTP layer.
"""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from testbed.cases import released_widths
from testbed.cases import sparse_mla_reference as reference
from testbed.cases import sparse_mla_weights as weights
from testbed.cases.released_widths import DEVICE, WRITING_GIB
from testbed.cases.sparse_mla import VOCAB_SIZE
from testbed.folders import kept_checkpoint
from testbed.gpu_memory import claimed

DATA = Path(__file__).parents[1] / "data" / "sparse_mla"
RELEASES = ("DeepSeek-V3.2", "GLM-5.2-FP8")

_EXPERTS = 16  # the fewest for V3.2's eight groups
_KEPT_LAYERS = (2, 3)
_ATTENTION_GAIN = 16  # a mean over 2,048 keys is an eighth of the tiny models' over 32


def released_config(release):
    return json.loads((DATA / f"{release}.json").read_text())


def cut_config(release):
    config = released_config(release)
    kept = (*_KEPT_LAYERS, config["num_hidden_layers"])
    config |= {"vocab_size": VOCAB_SIZE, "eos_token_id": 1, "pad_token_id": None}
    config |= {"n_routed_experts": _EXPERTS, "num_hidden_layers": len(_KEPT_LAYERS)}
    for field in config.keys() & {"first_k_dense_replace", "index_skip_topk_offset"}:
        config[field] -= _KEPT_LAYERS[0]
    for field in config.keys() & {"indexer_types", "mlp_layer_types"}:
        config[field] = [config[field][layer] for layer in _KEPT_LAYERS]
    if modules := config["quantization_config"].get("modules_to_not_convert"):
        modules[:] = filter(None, (_renumbered(module, kept) for module in modules))
    return config


def _renumbered(module, kept):
    if not (match := re.fullmatch(r"model\.layers\.(\d+)(.*)", module)):
        return module
    return int(match[1]) in kept and f"model.layers.{kept.index(int(match[1]))}{match[2]}"


def checkpoint(release):
    """About 2.5 GB."""
    config = cut_config(release)

    def write(folder):
        with claimed(WRITING_GIB):
            tensors = weights.random_tensors(config, True, _ATTENTION_GAIN, DEVICE)
        weights.write_checkpoint(folder, config, tensors, VOCAB_SIZE)

    return kept_checkpoint([config, DEVICE], write)


def assert_close(release, answers, fp8_inputs=True):
    folder = checkpoint(release)
    released_widths.assert_close(
        answers,
        exact=lambda: _model(folder, torch.float32),
        coarse=lambda: _model(folder, torch.bfloat16, fp8_inputs),
        gib=12,
    )


def _model(folder, dtype, fp8_inputs=False):
    """transformers' model on the dequantised weights: its own fp8 path needs hub kernels."""
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
    tensors = load_file(folder / "model.safetensors")

    def read(name):
        values, scales = tensors[name].to(DEVICE), tensors.get(f"{name}_scale_inv")
        return values if scales is None else weights.dequantize_blocks(values, scales.to(DEVICE))

    for name, target in model.state_dict().items():
        if not (stacked := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name)):
            target.copy_(read(name))
            continue
        for expert, matrix in enumerate(target):
            names = (f"{stacked[1]}.{expert}.{part}_proj.weight" for part in stacked[2].split("_"))
            matrix.copy_(torch.cat([read(name) for name in names]))
    return reference.with_engine_rounding(model, fp8_inputs=fp8_inputs)
