"""A tiny random Qwen2.5-VL. Its tower has heads of 80, and alternates window and full attention."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from testbed.logprobs import reference_logprobs

VISION_LAYERS = 4
_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
PROMPT = f"One {_IMAGE} and another {_IMAGE}, compared:"

_SPECIAL_TOKENS = [
    f"<|{name}|>" for name in ("endoftext", "vision_start", "vision_end", "image_pad", "video_pad")
]
_VOCABULARY = {token: i for i, token in enumerate(sorted(ByteLevel.alphabet()) + _SPECIAL_TOKENS)}

# Flat, as in the real checkpoints.
_CONFIG = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": _VOCABULARY["<|endoftext|>"],
    "eos_token_id": _VOCABULARY["<|endoftext|>"],
    "vision_start_token_id": _VOCABULARY["<|vision_start|>"],
    "vision_end_token_id": _VOCABULARY["<|vision_end|>"],
    "image_token_id": _VOCABULARY["<|image_pad|>"],
    "video_token_id": _VOCABULARY["<|video_pad|>"],
    "vision_config": {
        "depth": VISION_LAYERS,
        "fullatt_block_indexes": [1, 3],
        "hidden_size": 160,
        "num_heads": 2,
        "intermediate_size": 64,
        "out_hidden_size": 128,
        "window_size": 112,
    },
}
_PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "processor_class": "Qwen2_5_VLProcessor",
    "image_mean": [0.5] * 3,
    "image_std": [0.25] * 3,
    "min_pixels": 56 * 56,
    "max_pixels": 280 * 280,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}" + _IMAGE + "{% endif %}"
    "{% endfor %}{% endif %}{% endfor %}"
)


def write_checkpoint(folder):
    """Weights, tokenizer and processor, none of them downloaded. Returns the folder."""
    folder = Path(folder)
    torch.manual_seed(0)
    config = transformers.Qwen2_5_VLConfig(**json.loads(json.dumps(_CONFIG)))
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    for weight in model.parameters():
        if weight.dim() > 1:  # the default, 0.02, would leave attention uniform
            weight.data.normal_(std=weight[0].numel() ** -0.5)
    model.lm_head.weight.data[_VOCABULARY[_SPECIAL_TOKENS[0]] :] = 0  # so that it writes only text
    model.save_pretrained(folder)
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=_VOCABULARY, merges=[], extra_special_tokens=_SPECIAL_TOKENS[1:]
    )
    tokenizer.chat_template = _CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSOR))
    return folder


def images():
    """Two sizes that need no resizing, and leave partial windows at the edges."""
    random = np.random.default_rng(0)
    return [
        Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8))
        for size in ((168, 252), (140, 84))
    ]


def reference(folder, answer, dtype=torch.float32):
    """transformers' log-probabilities for an engine's `Answer` to `PROMPT` with `images()`."""
    model, inputs = _load(str(folder), dtype)
    assert answer.prompt == inputs["input_ids"][0].tolist(), "the engine built another prompt"
    is_image = torch.tensor([answer.sequence]) == model.config.image_token_id
    return reference_logprobs(
        model,
        answer.sequence,
        pixel_values=inputs["pixel_values"],
        image_grid_thw=inputs["image_grid_thw"],
        mm_token_type_ids=is_image.int(),
    )


def prompt_tokens(folder):
    """`PROMPT`, with each image's placeholder repeated once for each of its tokens."""
    return _load(str(folder), torch.float32)[1]["input_ids"][0].tolist()


@cache
def _load(folder, dtype):
    model = transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained(folder, dtype=dtype)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    return model.eval(), processor(text=[PROMPT], images=images(), return_tensors="pt")
