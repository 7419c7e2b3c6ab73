"""A tiny random DeepSeek V4, with the released config spelling, tensor names, and row widths.

Its four layers have ratios 0, 4, 128 and 4, and the first three are hash-routed. YaRN and the
clamp set in early enough for 300 tokens to show them.
"""

from functools import cache

from testbed.cases.deepseek_v4_weights import quantized_config, random_tensors
from testbed.cases.sparse_mla import VOCAB_SIZE, folder_of

CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "max_position_embeddings": 4096,
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
    "compress_ratios": [0, 4, 128, 4, 0],
    "hidden_act": "silu",
    "hidden_size": 256,
    "rms_norm_eps": 1e-6,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "attention_bias": False,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 128,
    "index_topk": 16,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 256,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "num_hash_layers": 3,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "swiglu_limit": 1.5,
}


@cache
def checkpoint(experts=None, **changes):
    """A folder that lasts as long as this process. `changes` replace fields of the config.

    `experts` is "fp4" or "fp8" for the released weight formats. Every form holds the same values.
    """
    config = CONFIG | changes
    return folder_of(quantized_config(config, experts), random_tensors(config, experts))
