"""A tiny random GLM-5.3-Flash checkpoint, with the released tensor names and row and index widths.

Linear and sparse layers alternate, so that each of two pipeline stages has both. The first layer
is dense and the others have experts. Token 7 is the word "w7".
"""

import atexit
import json
import shutil
import tempfile
from copy import deepcopy
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import Glm5NextConfig, Glm5NextForConditionalGeneration
from transformers.core_model_loading import revert_weight_conversion

from testbed.cases import sparse_mla_weights as weights
from testbed.cases.sparse_mla import BLOCK_FP8_CONFIG, TOPK, VOCAB_SIZE

_MARKS = {
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
}
PICTURE = "<|begin_of_image|><|image|><|end_of_image|>"

TEXT_CONFIG = {
    "model_type": "glm5_next_text",
    "dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE + 64,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "max_position_embeddings": 16384,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "index_topk": TOPK,
    "index_kpool": 4,
    "linear_attn_config": {"num_heads": 2},
    "rms_norm_eps": 1e-3,  # large enough to show a norm that keeps an engine's default
}
_VISION_CONFIG = {
    "model_type": "glm5_next_vision",
    "depth": 2,
    "hidden_size": 128,
    "num_heads": 2,
    "intermediate_size": 128,
    "projection_intermediate_size": 128,
    "swiglu_limit": 10.0,
    "rms_norm_eps": 0.1,  # likewise
}
_PATCHES = {
    "image_mean": [0.5] * 3,
    "image_std": [0.25] * 3,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "patch_expand_factor": 1,
    "min_image_tokens": 4,
    "max_image_tokens": 48,
}
_PROCESSOR = {
    "processor_class": "Glm5NextProcessor",
    "image_processor": _PATCHES | {"image_processor_type": "Glm5NextImageProcessor"},
    "video_processor": _PATCHES | {"video_processor_type": "Glm5NextVideoProcessor", "fps": 2},
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}" + PICTURE + "{% endif %}"
    "{% endfor %}{% endif %}{% endfor %}"
)
# As in the released fp8 checkpoint: the MLPs, and four matrices of each sparse layer.
_FP8_MLP = ("gate_proj", "up_proj", "down_proj")
_FP8_SPARSE = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj")
_CLAMPED_GAIN = 8  # a fifth of an MLP's inner values then pass the limit of 10


def whole_config(text=TEXT_CONFIG):
    return deepcopy(
        {
            "architectures": ["Glm5NextForConditionalGeneration"],
            "model_type": "glm5_next",
            "text_config": text,
            "vision_config": _VISION_CONFIG | {"out_hidden_size": text["hidden_size"]},
            **{field: VOCAB_SIZE + number for number, field in enumerate(_MARKS)},
        }
    )


@cache
def checkpoint(block_fp8=False):
    """A folder that lasts as long as this process."""
    config = whole_config()
    return folder_of(config, random_tensors(config, block_fp8))


def folder_of(config, tensors):
    folder = Path(tempfile.mkdtemp(prefix="twinhull-glm53-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write(folder, config, tensors)


def write(folder, config, tensors):
    if any(name.endswith("_scale_inv") for name in tensors):
        plain = [
            name.removesuffix(".weight").replace("language_model.", "")
            for name in tensors
            if name.endswith(".weight") and f"{name}_scale_inv" not in tensors
        ]
        config = config | {
            "quantization_config": BLOCK_FP8_CONFIG | {"modules_to_not_convert": plain}
        }
    weights.write_checkpoint(folder, config, tensors, VOCAB_SIZE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(_MARKS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"pad_token": "w1"}))
    (folder / "processor_config.json").write_text(json.dumps(_PROCESSOR))
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)
    return folder


def released_shapes(config):
    """transformers' own tensors, under the names that it saves them by."""
    with torch.device("meta"):
        model = Glm5NextForConditionalGeneration(Glm5NextConfig(**deepcopy(config)))
    saved = revert_weight_conversion(model, model.state_dict())
    return {name: tuple(saved[name].shape) for name in sorted(saved)}


def random_tensors(config, block_fp8=False, attention_gain=3, device="cpu"):
    """Every fp8 matrix is a whole number of steps, so both forms hold the same weights."""
    generator, shapes = torch.Generator(device).manual_seed(0), released_shapes(config)
    tensors = {}
    for name, shape in shapes.items():
        module, _, last = name.removesuffix(".weight").rpartition(".")
        is_sparse = f"{module}.kv_b_proj.weight" in shapes
        gain = attention_gain if is_sparse and last == "o_proj" else 1
        values = gain * _random_weights(name, shape, generator)
        if "language_model" in name and last in (_FP8_SPARSE if is_sparse else _FP8_MLP):
            fp8, scales = weights._quantize_blocks(values)
            if block_fp8:
                tensors |= {name: fp8.cpu(), f"{name}_scale_inv": scales.cpu()}
                continue
            values = weights.dequantize_blocks(fp8, scales)
        tensors[name] = values.bfloat16().cpu()
    tensors["lm_head.weight"][VOCAB_SIZE:] = 0  # so that it writes only words
    return tensors


def _random_weights(name, shape, generator):
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if name.endswith("dt_bias"):  # some channels forget in a token, others in hundreds
        return 2 * noise - 4
    if name.endswith(("embed_tokens.weight", "_ape", "_base")):
        return noise
    if len(shape) == 1:
        return 0.1 * noise + (0 if name.endswith(("bias", "A_log")) else 1)
    gain = _CLAMPED_GAIN if "gate_proj" in name or "up_proj" in name else 1
    if "down_proj" in name:
        gain = 0.4 / _CLAMPED_GAIN**2
    return noise * gain * noise[0].numel() ** -0.5
