"""LoRA adapters for the tiny sparse-MLA checkpoints, and transformers on the merged weights."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from testbed import logprobs
from testbed.cases import sparse_mla_reference as reference
from testbed.cases.sparse_mla import folder_of

INDEXER = ("wq_b", "wk", "weights_proj")
ATTENTION = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
DENSE_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
PROMPT_LENGTH = 70  # past top-k, and past a page
_ALPHA_PER_RANK = 2


@dataclass(frozen=True)
class Adapter:
    folder: Path  # in PEFT's format
    prompt: list[int]  # on which the merged model meets no near-tie
    merged: torch.nn.Module
    base: torch.nn.Module

    def assert_applied(self, answer):
        """`answer` is the merged model's, and too far from the base model's to be that."""
        logprobs.assert_matches(answer, logprobs.reference_logprobs(self.merged, answer.sequence))
        unadapted = logprobs.reference_logprobs(self.base, answer.sequence)
        assert logprobs.logprob_errors(answer, unadapted).max() > 0.05


@cache
def adapter(checkpoint, targets, rank=4):
    """On every module of the folder `checkpoint` whose name ends in one of `targets`."""
    config = json.loads((checkpoint / "config.json").read_text())
    tensors = load_file(checkpoint / "model.safetensors")
    factors = random_factors(checkpoint, targets, rank)
    for name, a in factors.items():
        if ".lora_A" in name:
            weight = name.removeprefix("base_model.model.").replace(".lora_A", "")
            b = factors[name.replace("lora_A", "lora_B")]
            tensors[weight] = tensors[weight].float() + _ALPHA_PER_RANK * b.float() @ a.float()
    merged_folder = folder_of(config, tensors)
    merged, base = (
        reference.with_engine_rounding(reference.load(folder))
        for folder in (merged_folder, checkpoint)
    )
    folder = write_adapter(merged_folder / "adapter", factors, targets, rank)
    return Adapter(folder, reference.settled_prompt(merged, PROMPT_LENGTH), merged, base)


def random_factors(checkpoint, targets, rank):
    """As PEFT names them. Each product is about a fifth of the weight that it changes."""
    layers = json.loads((checkpoint / "config.json").read_text())["num_hidden_layers"]
    generator, factors = torch.Generator().manual_seed(rank), {}
    for name, weight in sorted(load_file(checkpoint / "model.safetensors").items()):
        module = name.removesuffix(".weight")
        is_mtp = module.startswith(f"model.layers.{layers}.")
        if module.endswith(tuple(f".{target}" for target in targets)) and not is_mtp:
            outputs, inputs = weight.shape
            a = torch.randn(rank, inputs, generator=generator) * 0.2 * weight.float().std()
            b = torch.randn(outputs, rank, generator=generator) * rank**-0.5
            factors[f"base_model.model.{module}.lora_A.weight"] = a.bfloat16()
            factors[f"base_model.model.{module}.lora_B.weight"] = b.bfloat16()
    return factors


def write_adapter(folder, factors, targets, rank, **options):
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": _ALPHA_PER_RANK * rank}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"target_modules": targets} | options)
    )
    save_file(factors, folder / "adapter_model.safetensors")
    return folder
