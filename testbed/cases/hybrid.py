"""Config fields of a tiny model of each hybrid family that the engines bring themselves."""

from transformers import AutoConfig

COMMON = {
    "vocab_size": 32,
    "hidden_size": 48,
    "intermediate_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 8}
DELTA_NET = MIXED | {
    "head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "linear_conv_kernel_dim": 5,
}
# No two sizes within a family are equal, so that reading the wrong field shows.
FAMILIES = {
    "nemotron_h": {
        "hybrid_override_pattern": "M*-M",
        "head_dim": 10,
        "mamba_num_heads": 6,
        "mamba_head_dim": 14,
        "n_groups": 2,
        "ssm_state_size": 9,
        "conv_kernel": 5,
        "chunk_size": 8,
    },
    "falcon_h1": {
        "num_hidden_layers": 2,
        "mamba_d_ssm": 84,
        "mamba_n_heads": 6,
        "mamba_n_groups": 2,
        "mamba_d_state": 9,
        "mamba_d_conv": 5,
        "mamba_chunk_size": 8,
    },
    "qwen3_next": DELTA_NET | EXPERTS | {"num_experts": 2},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"num_experts": 2},
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_L_cache": 5},
    "kimi_linear": MIXED
    | EXPERTS
    | {
        "num_key_value_heads": 4,
        "linear_num_heads": 6,
        "linear_head_dim": 14,
        "linear_conv_kernel_dim": 5,
        "kv_lora_rank": 20,
        "qk_rope_head_dim": 8,
        "num_local_experts": 2,
    },
}


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)


def released_fields(family):
    """The same model in the spelling of its released configs, which the engines read."""
    fields = COMMON | FAMILIES[family]
    if family.startswith("qwen3"):
        return fields | {"full_attention_interval": 2}
    if family == "lfm2":
        return fields | {"conv_dim": fields["hidden_size"]}
    if family == "kimi_linear":
        sizes = {"num_heads": 6, "head_dim": 14, "short_conv_kernel_size": 5}
        layers = {"kda_layers": [1, 3], "full_attn_layers": [2]}
        return fields | {"linear_attn_config": sizes | layers}
    return fields


# Config fields and variables that set a state's dtype in some engine, for some family.
STATE_SETTINGS = [
    ({}, {}),
    ({"dtype": "float16"}, {}),
    ({"dtype": "float32"}, {}),
    ({"mamba_ssm_dtype": "float32"}, {}),
    ({"mamba_ssm_dtype": "float16"}, {}),
    ({"mamba_ssm_cache_dtype": "float16"}, {}),
    ({"mamba_ssm_cache_dtype": "auto"}, {}),
    ({}, {"SGLANG_MAMBA_SSM_DTYPE": "bfloat16", "SGLANG_MAMBA_CONV_DTYPE": "float32"}),
]
