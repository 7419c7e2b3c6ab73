"""Tiny random DeepSeek V3.2 and GLM-5 checkpoints, with the real ones' tensor names and head sizes.

Both have a dense layer and then experts. GLM's odd layers share the top-k of the layer before.
"""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

TOPK = 32
VOCAB_SIZE = 256
FP8_BLOCK = 128

_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "max_position_embeddings": 16384,
    "hidden_act": "silu",
    "hidden_size": 256,
    "intermediate_size": 256,
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_topk": TOPK,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
CONFIGS = {
    "deepseek_v32": _COMMON
    | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "num_hidden_layers": 2,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "n_group": 2,
        "topk_group": 1,
        "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "glm_moe_dsa": _COMMON
    | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 4,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
        "rope_interleave": True,
        "indexer_rope_interleave": True,
        "index_topk_pattern": "FSFS",
    },
}
FAMILIES = tuple(CONFIGS)

_BLOCK_FP8_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
}
_NEVER_QUANTIZED = ("embed_tokens", "lm_head", "mlp.gate.", "weights_proj")


@cache
def checkpoint(family, block_fp8=False, **changes):
    """A folder that lasts as long as this process. `changes` replace fields of the config.

    Every matrix is a whole number of fp8 steps, so both forms hold the same weights.
    """
    folder = Path(tempfile.mkdtemp(prefix=f"twinhull-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    config = CONFIGS[family] | changes
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape in _shapes(config):
        values = _random_weights(name, shape, generator)
        if len(shape) == 2 and not any(part in name for part in _NEVER_QUANTIZED):
            fp8, scales, values = _quantize_blocks(values)
            if block_fp8:
                tensors |= {name: fp8, f"{name}_scale_inv": scales}
                continue
        is_float32 = "k_norm" in name or "correction_bias" in name
        tensors[name] = values.bfloat16().float() if is_float32 else values.bfloat16()
    if block_fp8:
        config |= {"quantization_config": _BLOCK_FP8_CONFIG}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_tokenizer(folder)
    return folder


def _shapes(config):
    hidden = config["hidden_size"]
    yield "model.embed_tokens.weight", (VOCAB_SIZE, hidden)
    yield "model.norm.weight", (hidden,)
    yield "lm_head.weight", (VOCAB_SIZE, hidden)
    for layer in range(config["num_hidden_layers"]):
        shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        shapes |= _prefixed("self_attn", _attention_shapes(config))
        if config.get("index_topk_pattern", "F" * (layer + 1))[layer] == "F":
            shapes |= _prefixed("self_attn.indexer", _indexer_shapes(config))
        if layer < config["first_k_dense_replace"]:
            shapes |= _prefixed("mlp", _mlp_shapes(hidden, config["intermediate_size"]))
        else:
            shapes |= _prefixed("mlp", _expert_shapes(config))
        yield from _prefixed(f"model.layers.{layer}", shapes).items()


def _prefixed(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _attention_shapes(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    return {
        "q_a_proj.weight": (q_rank, hidden),
        "q_a_layernorm.weight": (q_rank,),
        "q_b_proj.weight": (heads * (nope + rope), q_rank),
        "kv_a_proj_with_mqa.weight": (kv_rank + rope, hidden),
        "kv_a_layernorm.weight": (kv_rank,),
        "kv_b_proj.weight": (heads * (nope + value), kv_rank),
        "o_proj.weight": (hidden, heads * value),
    }


def _indexer_shapes(config):
    hidden, heads, width = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    return {
        "wq_b.weight": (heads * width, config["q_lora_rank"]),
        "wk.weight": (width, hidden),
        "k_norm.weight": (width,),
        "k_norm.bias": (width,),
        "weights_proj.weight": (heads, hidden),
    }


def _mlp_shapes(hidden, inner):
    return {
        "gate_proj.weight": (inner, hidden),
        "up_proj.weight": (inner, hidden),
        "down_proj.weight": (hidden, inner),
    }


def _expert_shapes(config):
    hidden, experts = config["hidden_size"], config["n_routed_experts"]
    shapes = {"gate.weight": (experts, hidden), "gate.e_score_correction_bias": (experts,)}
    for prefix in ("shared_experts", *(f"experts.{number}" for number in range(experts))):
        shapes |= _prefixed(prefix, _mlp_shapes(hidden, config["moe_intermediate_size"]))
    return shapes


def _random_weights(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 1:
        return 0.1 * noise + (0 if name.endswith("bias") else 1)
    if "embed_tokens" in name:
        return noise
    # Attention outweighs the experts, so that a wrong selection shows above bf16's noise.
    gain = 2 if "o_proj" in name else 0.3 if "down_proj" in name else 1
    return noise * gain * shape[1] ** -0.5


def _quantize_blocks(matrix):
    """The fp8 values, each block's power-of-two scale, and their product."""
    largest = F.max_pool2d(matrix.abs()[None], FP8_BLOCK, ceil_mode=True)[0]
    scales = (largest / 448).log2().ceil().exp2()
    spread = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
    spread = spread[: matrix.shape[0], : matrix.shape[1]]
    fp8 = (matrix / spread).to(torch.float8_e4m3fn)
    return fp8, scales, fp8.float() * spread


def _write_tokenizer(folder):
    """Token 7 is the word "w7"."""
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCAB_SIZE)}, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w0", "eos_token": "w1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
