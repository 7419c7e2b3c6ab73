"""The options that the sparse MLA flag accepts, until a family's glue allows more."""

from typing import Any

import torch

from sglang_plugin import options
from sglang_plugin.flags import SPARSE_MLA_BACKEND

Allowed = dict[str, tuple[Any, ...]]  # each field of the server's arguments, and its values

_EVERY_FAMILY: Allowed = {
    **dict.fromkeys(options.ATTENTION_FIELDS, (None, SPARSE_MLA_BACKEND)),
    "dsa_prefill_backend": (None,),
    "dsa_decode_backend": (None,),
    "speculative_algorithm": (None,),
    "dcp_size": (1,),
    "enable_prefill_cp": (False,),
    "enable_dsa_cache_layer_split": (False,),
    "enable_kv_cache_sharding": (False,),
    "enable_unified_memory": (False,),
    "enable_hisparse": (False,),
    "enable_fp4_indexer": (False,),
    "enable_dsa_fp4_indexer": (False,),
    "enable_flashindexer": (False,),
    "enable_return_indexer_topk": (False,),
    "indexer_kv_cache_dtype": (None,),
    "enable_nvidia_megakernel": (False,),
    "enable_two_batch_overlap": (False,),
    "enable_deterministic_inference": (False,),
    "rl_on_policy_target": (None,),
    "enable_lora": (None, False),
    "lora_paths": (None, []),
    "model_impl": ("auto", "sglang"),
    "is_embedding": (False,),
    "kv_canary": ("none",),
    # These move pages to another memory, or to another server.
    "disaggregation_mode": ("null",),
    "enable_hierarchical_cache": (False,),
    "hicache_storage_backend": (None,),
    "enable_unified_cache_external_linker": (False,),
    "enable_lmcache": (False,),
    "enable_flexkv": (False,),
}


def allowed_options(model: Any) -> Allowed:
    """`model` is SGLang's ModelConfig."""
    plain = ("auto", "bf16", "bfloat16") if model.dtype == torch.bfloat16 else ("auto",)
    # SGLang's name for the 656-byte rows of fp8_ds_mla is fp8_e4m3.
    return _EVERY_FAMILY | {"kv_cache_dtype": (*plain, "fp8_e4m3")}
