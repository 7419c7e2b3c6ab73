"""Tiny GLM checkpoints with a tensor missing, renamed or misshapen, or rightly left out."""

import re

import pytest
import torch

from testbed.cases.sparse_mla import BLOCK_FP8_CONFIG, CONFIGS, folder_of
from testbed.cases.sparse_mla_released import released_config
from testbed.cases.sparse_mla_weights import random_tensors

CONFIG = CONFIGS["glm_moe_dsa"]
MTP_CONFIG = CONFIG | {"num_nextn_predict_layers": 1}
BROKEN = ("no-indexer-tensor", "no-expert", "renamed", "misshapen")
_LAYER = "model.layers.2"
EXPERT = f"{_LAYER}.mlp.experts.5.up_proj"
O_PROJ = f"{_LAYER}.self_attn.o_proj"
NVFP4_CONFIG = released_config("GLM-5.2-NVFP4")["quantization_config"] | {
    "ignore": [
        "lm_head",
        "model.embed_tokens",
        "model.layers.0*",
        "*self_attn*",
        "*shared_experts*",
    ]
}


def without(tensors, name):
    """The tensors, and a pattern for the error that they should give."""
    assert name in tensors
    return {key: x for key, x in tensors.items() if key != name}, f"lacks {re.escape(name)}"


def doubled(tensors, name):
    """A sharding loader would take its part of the longer tensor without a word."""
    return tensors | {name: torch.cat([tensors[name]] * 2)}, rf"{re.escape(name)} has (shape )?\["


def broken_checkpoints():
    tensors = random_tensors(CONFIG)
    renamed = {name.replace("o_proj", "out_proj"): x for name, x in tensors.items()}
    return {
        "no-indexer-tensor": without(tensors, f"{_LAYER}.self_attn.indexer.wq_b.weight"),
        "no-expert": without(tensors, f"{EXPERT}.weight"),
        "renamed": (renamed, r"no use for: \S+out_proj"),
        "misshapen": doubled(tensors, f"{_LAYER}.self_attn.q_b_proj.weight"),
    }


def tied_folder():
    tensors, _ = without(random_tensors(CONFIG), "lm_head.weight")
    return folder_of(CONFIG | {"tie_word_embeddings": True}, tensors)


def quantized_loads(method):
    """A `quantization_config`, tensors that fit it, and (tensors, error pattern) that do not."""
    if method == "fp8-mtp":
        return _draft_loads()
    if method == "fp8":
        tensors = random_tensors(MTP_CONFIG, block_fp8=True)
        matrices = (
            EXPERT,
            O_PROJ,
            f"{_LAYER}.self_attn.q_a_proj",
            f"{_LAYER}.self_attn.indexer.wk",
        )
        faults = [without(tensors, f"{matrix}.weight_scale_inv") for matrix in matrices]
        faults.append(doubled(tensors, f"{O_PROJ}.weight_scale_inv"))
        faults.append((random_tensors(CONFIG), r"lacks \S+weight_scale_inv"))
        scaled_head = tensors | {"lm_head.weight_scale_inv": torch.ones(2, 2)}
        return BLOCK_FP8_CONFIG, tensors, [*faults, (scaled_head, "lm_head.weight_scale_inv")]
    tensors = dict(_nvfp4_experts(random_tensors(CONFIG)))
    suffixes = ("weight", "weight_scale", "weight_scale_2", "input_scale")
    faults = [without(tensors, f"{EXPERT}.{suffix}") for suffix in suffixes]
    faults.append(doubled(tensors, f"{EXPERT}.weight"))
    unscaled = {name: x for name, x in tensors.items() if not name.endswith("scale_2")}
    return NVFP4_CONFIG, tensors, [*faults, (unscaled, r"lacks \S+weight_scale_2")]


def _draft_loads():
    tensors, layer = random_tensors(MTP_CONFIG, block_fp8=True), "model.layers.4"
    names = ("eh_proj.weight", "mlp.experts.5.up_proj.weight", "self_attn.o_proj.weight_scale_inv")
    faults = [without(tensors, f"{layer}.{name}") for name in names]
    unquantized = {f"{layer}.self_attn.o_proj.weight": torch.zeros(256, 1024)}
    faults.append(without(tensors | unquantized, f"{layer}.self_attn.o_proj.weight_scale_inv"))
    return BLOCK_FP8_CONFIG, tensors, faults


def _nvfp4_experts(tensors):
    """ModelOpt's names, shapes and dtypes. The values mean nothing."""
    for name, tensor in tensors.items():
        if ".experts." not in name:
            yield name, tensor
            continue
        (rows, columns), matrix = tensor.shape, name.removesuffix(".weight")
        yield name, torch.ones(rows, columns // 2, dtype=torch.uint8)
        yield f"{name}_scale", torch.ones(rows, columns // 16).to(torch.float8_e4m3fn)
        yield f"{name}_scale_2", torch.ones(())
        yield f"{matrix}.input_scale", torch.ones(())


def assert_loads_only_if_whole(model, tensors, broken):
    model.load_weights(tensors.items())
    for wrong, error in broken:
        model.checked_load.whole = True
        with pytest.raises(ValueError, match=error):
            model.load_weights(wrong.items())
