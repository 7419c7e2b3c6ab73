"""Random weights for DeepSeek V3.2 and GLM-5, under the released checkpoints' names."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

FP8_BLOCK = 128
_NEVER_QUANTIZED = ("embed_tokens", "head", "mlp.gate.", "weights_proj", "eh_proj")


def random_tensors(config, block_fp8=False, attention_gain=2, device="cpu"):
    """Every matrix is a whole number of fp8 steps, so both forms hold the same weights."""
    generator = torch.Generator(device).manual_seed(0)
    tensors = {}
    for name, shape in _shapes(config):
        values = _random_weights(name, shape, generator, attention_gain)
        if len(shape) == 2 and not any(part in name for part in _NEVER_QUANTIZED):
            fp8, scales = _quantize_blocks(values)
            if block_fp8:
                tensors |= {name: fp8.cpu(), f"{name}_scale_inv": scales.cpu()}
                continue
            values = dequantize_blocks(fp8, scales)
        is_float32 = "k_norm" in name or "correction_bias" in name
        tensors[name] = (values.bfloat16().float() if is_float32 else values.bfloat16()).cpu()
    return tensors


def write_checkpoint(folder, config, tensors, vocab_size):
    """Token 7 is the word "w7"."""
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(vocab_size)}, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w0", "eos_token": "w1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _shapes(config):
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    table = (config["vocab_size"], hidden)
    yield "model.embed_tokens.weight", table
    yield "model.norm.weight", (hidden,)
    yield "lm_head.weight", table
    pattern = config.get("indexer_types") or config.get("index_topk_pattern") or "F" * layers
    for layer in range(layers + config.get("num_nextn_predict_layers", 0)):
        shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        shapes |= _prefixed("self_attn", _attention_shapes(config))
        if layer >= layers or pattern[layer] in ("F", "full"):
            shapes |= _prefixed("self_attn.indexer", _indexer_shapes(config))
        if layer < config["first_k_dense_replace"]:
            shapes |= _prefixed("mlp", _mlp_shapes(hidden, config["intermediate_size"]))
        else:
            shapes |= _prefixed("mlp", _expert_shapes(config))
        if layer >= layers:
            shapes |= {
                f"{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "shared_head.norm")
            }
            shapes |= {"embed_tokens.weight": table, "shared_head.head.weight": table}
            shapes |= {"eh_proj.weight": (hidden, 2 * hidden)}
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
        count = config["n_shared_experts"] if prefix == "shared_experts" else 1
        shapes |= _prefixed(prefix, _mlp_shapes(hidden, count * config["moe_intermediate_size"]))
    return shapes


def _random_weights(name, shape, generator, attention_gain):
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if len(shape) == 1:
        return 0.1 * noise + (0 if name.endswith("bias") else 1)
    if "embed_tokens" in name:
        return noise
    # Attention outweighs the experts, so that a wrong selection shows above bf16's noise.
    gain = attention_gain if "o_proj" in name else 0.3 if "down_proj" in name else 1
    return noise * gain * shape[1] ** -0.5


def _quantize_blocks(matrix):
    """The fp8 values, and each block's power-of-two scale."""
    largest = F.max_pool2d(matrix.abs()[None], FP8_BLOCK, ceil_mode=True)[0]
    scales = (largest / 448).log2().ceil().exp2()
    return dequantize_blocks(matrix, 1 / scales).to(torch.float8_e4m3fn), scales


def dequantize_blocks(values, scales):
    spread = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
    return values.float() * spread[: values.shape[0], : values.shape[1]]
