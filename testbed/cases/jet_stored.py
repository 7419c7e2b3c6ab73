"""The tiny Jet-Nemotron as twinhull's first release saved it: sharded state, and tensorizer."""

import torch

from testbed.cases import jet_nemotron as jet

_GENERATOR = "dynamic_conv1d.kernel_generator"
_INPUTS = ("q_proj", "k_proj", "v_proj", "g_proj", f"{_GENERATOR}.w1", "a_proj", "b_proj")
_MIXER = {
    "taps_weight": f"{_GENERATOR}.w2.weight",
    "taps_bias": f"{_GENERATOR}.w2.bias",
    "a_log": "A_log",
    "dt_bias": "dt_bias",
    "norm_weight": "o_norm.weight",
    "out_weight": "o_proj.weight",
}


def write_sharded_state(folder, engine):
    """One rank's file, for "vllm" or "sglang"."""
    jet.write_variant(folder, _stored_tensors(engine))
    (folder / "model.safetensors").rename(folder / "model-rank-0-part-0.safetensors")
    return folder


def write_tensorized(path):
    """As vLLM's `save_tensorized_model` wrote it, less the rope's table."""
    from tensorizer import TensorSerializer

    tensors, model = _stored_tensors("vllm"), torch.nn.Module()
    tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"].clone()
    for name, tensor in (tensors | {"vllm_tensorized_marker": torch.ones(1)}).items():
        *parents, leaf = name.split(".")
        module = model
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = module.get_submodule(parent)
        if leaf.endswith("_scale"):
            module.register_buffer(leaf, tensor)
        else:
            module.register_parameter(leaf, torch.nn.Parameter(tensor, requires_grad=False))
    serializer = TensorSerializer(path)
    serializer.write_module(model)
    serializer.close()
    return path


def _stored_tensors(engine):
    tensors = {name: tensor.float() for name, tensor in jet.tiny_tensors().items()}

    def stack(path, parts, kind="weight"):
        return torch.cat([tensors.pop(f"{path}.{part}.{kind}") for part in parts])

    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    for layer, kind in enumerate(jet.config_dict()["layer_types"]):
        mlp, path = f"model.layers.{layer}.mlp", f"model.layers.{layer}.self_attn"
        tensors[f"{mlp}.gate_up_proj.weight"] = stack(mlp, ("gate_proj", "up_proj"))
        if kind == "jet":
            mixer = f"{path}.mixer" if engine == "vllm" else path
            rows = stack(path, _INPUTS)
            tensors[f"{mixer}.in_weight"] = torch.nn.functional.pad(
                rows, (0, 0, 0, -len(rows) % 64)
            )
            for stored, name in _MIXER.items():
                tensors[f"{mixer}.{stored}"] = tensors.pop(f"{path}.{name}")
            continue
        for part in ("weight", "bias"):
            tensors[f"{path}.qkv_proj.{part}"] = stack(path, _INPUTS[:3], part)
        if engine == "vllm":
            tensors |= {f"{path}.attn._{x}_scale": torch.ones(()) for x in ("q", "k", "v", "prob")}
    return tensors
