"""Tiny random DeepSeek V3.2 and GLM-5 checkpoints, with the real ones' tensor names and head sizes.

Both have a dense layer and then experts. GLM's odd layers share the top-k of the layer before.
"""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from testbed.cases.sparse_mla_weights import FP8_BLOCK, random_tensors, write_checkpoint

TOPK = 32
VOCAB_SIZE = 256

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

BLOCK_FP8_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
}


@cache
def checkpoint(family, block_fp8=False, **changes):
    """A folder that lasts as long as this process. `changes` replace fields of the config."""
    config = CONFIGS[family] | changes
    if block_fp8:
        config |= {"quantization_config": BLOCK_FP8_CONFIG}
    return folder_of(config, random_tensors(config, block_fp8))


def folder_of(config, tensors):
    folder = Path(tempfile.mkdtemp(prefix="twinhull-sparse-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write_checkpoint(folder, config, tensors, VOCAB_SIZE)
