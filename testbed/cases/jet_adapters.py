"""LoRA adapters for the tiny Jet-Nemotron, and the checkpoints that merging them gives."""

import json

import torch
from safetensors.torch import save_file

from testbed.cases import jet_nemotron as jet

EVERY_TARGET = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "g_proj", "a_proj", "b_proj", "w1"),
    *("gate_proj", "up_proj", "down_proj"),
)
SOME_TARGETS = ("q_proj", "v_proj", "up_proj")  # each leaves a gap in its stacked layer


def random_factors(targets, rank):
    """As PEFT names them. Each product is about a fifth of the weight that it changes."""
    generator, factors = torch.Generator().manual_seed(rank), {}
    for name, weight in jet.tiny_tensors().items():
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] in targets:
            outputs, inputs = weight.shape
            scale = 0.2 * weight.float().std()
            a = torch.randn(rank, inputs, generator=generator) * scale
            b = torch.randn(outputs, rank, generator=generator) * rank**-0.5
            factors[f"base_model.model.{module}.lora_A.weight"] = a.bfloat16()
            factors[f"base_model.model.{module}.lora_B.weight"] = b.bfloat16()
    return factors


def write_adapter(folder, targets, rank):
    """Writes the adapter to `folder`, and returns the folder of the merged checkpoint."""
    factors, tensors = random_factors(targets, rank), jet.tiny_tensors()
    for name, a in factors.items():
        if ".lora_A" in name:
            weight = name.removeprefix("base_model.model.").replace(".lora_A", "")
            b = factors[name.replace("lora_A", "lora_B")]
            tensors[weight] = tensors[weight].float() + 2 * b.float() @ a.float()
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    merged = jet.write_variant(folder.with_name(f"{folder.name}-merged"), tensors)
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(factors, folder / "adapter_model.safetensors")
    return merged


def write_adapters(folder):
    """Writes "every", "some" and "refused". Returns the first two merged, then the base model."""
    write_adapter(folder / "refused", ("q_proj", "w2"), 8)
    every = write_adapter(folder / "every", EVERY_TARGET, 16)
    return [every, write_adapter(folder / "some", SOME_TARGETS, 8), jet.TINY]
