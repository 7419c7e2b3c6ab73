"""Random weights for DeepSeek V4, under the released names and in the released formats."""

from types import SimpleNamespace

import torch

from shared_ops.models.v4.tensors import BLOCK_FP8, ROUTED_EXPERT, checkpoint_shapes
from testbed.cases.sparse_mla import BLOCK_FP8_CONFIG
from testbed.cases.sparse_mla_weights import _quantize_blocks, dequantize_blocks

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_MXFP4_GROUP = 32
_FLOAT32 = ("hc_", "attn_sink", ".ape", "gate.bias")


def quantized_config(config, experts):
    if experts is None:
        return config
    quantization = BLOCK_FP8_CONFIG | {"scale_fmt": "ue8m0"}
    return config | {"expert_dtype": experts, "quantization_config": quantization}


def random_tensors(config, experts=None, attention_gain=4, device="cpu"):
    """The reference refuses a checkpoint whose names or shapes are not transformers' own."""
    generator = torch.Generator(device).manual_seed(0)
    tensors = {}
    for name, shape in checkpoint_shapes(SimpleNamespace(**config)).items():
        if name.endswith("tid2eid"):
            scores = _noise((shape[0], config["n_routed_experts"]), generator)
            stored = {name: scores.topk(shape[1]).indices}
        else:
            stored = _stored(name, _random(name, shape, generator, attention_gain), experts)
        tensors |= {name: tensor.cpu() for name, tensor in stored.items()}
    tensors["mtp.0.enorm.weight"] = torch.ones(config["hidden_size"])  # which a loader must skip
    return tensors


def _noise(shape, generator):
    return torch.randn(shape, generator=generator, device=generator.device)


def _random(name, shape, generator, attention_gain):
    noise = _noise(shape, generator)
    if name.endswith("attn_sink"):  # about a third of the softmax
        return noise + 4
    if name.endswith(("embed.weight", ".ape", "_base")):
        return noise
    if len(shape) == 1:
        return 0.2 * noise + (0 if name.endswith("bias") else 1)
    # Attention outweighs the experts, so that a wrong selection shows above bf16's noise.
    gain = attention_gain if "wo_b" in name else 0.5 if ".w2." in name else 1
    return noise * gain * shape[1] ** -0.5


def _stored(name, values, experts):
    """Every matrix is a whole number of its format's steps."""
    scale = name.removesuffix("weight") + "scale"
    if ROUTED_EXPERT.fullmatch(name):
        packed, scales, values = _quantize_mxfp4(values)
        if experts == "fp4":
            return {name: packed.view(torch.int8), scale: scales.to(torch.float8_e8m0fnu)}
    elif not BLOCK_FP8.fullmatch(name):
        return {name: values if any(part in name for part in _FLOAT32) else values.bfloat16()}
    fp8, scales = _quantize_blocks(values)
    if experts is None:
        return {name: dequantize_blocks(fp8, scales).bfloat16()}
    return {name: fp8, scale: scales.to(torch.float8_e8m0fnu) if experts == "fp4" else scales}


def _quantize_mxfp4(matrix):
    """The packed bytes, each group's scale, and the values that they stand for."""
    groups, steps = matrix.unflatten(1, (-1, _MXFP4_GROUP)), matrix.new_tensor(_E2M1)
    scales = (groups.abs().amax(-1, keepdim=True) / _E2M1[-1]).log2().ceil().exp2()
    sizes = torch.bucketize(groups.abs() / scales, (steps[1:] + steps[:-1]) / 2)
    codes = (sizes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    values = (steps[sizes] * scales).copysign(groups).flatten(1)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales[..., 0], values
