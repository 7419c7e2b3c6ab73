"""The dtypes that each engine gives a model and its caches when no flag says otherwise."""

from typing import Any

import torch

from shared_ops.hybrid.dtypes import Mamba2StateDType, mamba2_state_dtype
from shared_ops.hybrid.families import text_config_of
from shared_ops.runtime.checks import check_choice

ENGINES = ("vllm", "sglang")
_FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# The values of --kv-cache-dtype that are sized here, besides "auto".
_KV_DTYPES = {
    "vllm": {
        **dict.fromkeys(("fp8", "fp8_e4m3"), _E4M3),
        "fp8_e5m2": _E5M2,
        "bfloat16": torch.bfloat16,
        "float16": torch.float16,
    },
    "sglang": {
        "fp8_e4m3": _E4M3,
        "fp8_e5m2": _E5M2,
        **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    },
}
# vLLM keeps a temporal state in the model's dtype, unless its family has a field for it.
_VLLM_TEMPORAL_FIELDS = {
    "nemotron_h": "mamba_ssm_cache_dtype",
    "qwen3_5_text": "mamba_ssm_dtype",
    "qwen3_5_moe_text": "mamba_ssm_dtype",
}


def served_dtype(config: Any, engine: str) -> torch.dtype:
    """What `--dtype auto` means on a GPU: neither engine serves in float32 unasked."""
    check_choice("engine", engine, ENGINES)
    stated = text_config_of(config).dtype or config.dtype
    if stated in (torch.bfloat16, torch.float16):
        return stated
    return torch.bfloat16 if engine == "vllm" else torch.float16


def state_dtypes(config: Any, engine: str, model_dtype: torch.dtype) -> Mamba2StateDType:
    check_choice("engine", engine, ENGINES)
    text_config = text_config_of(config)
    family = text_config.model_type
    if family == "jet_nemotron":  # twinhull's own model, which is the same in both engines
        return mamba2_state_dtype(config, model_dtype=model_dtype)
    if engine == "sglang":
        return mamba2_state_dtype(None if family == "kimi_linear" else text_config)
    if family == "kimi_linear":
        return Mamba2StateDType(conv=model_dtype, temporal=torch.float32)
    temporal = model_dtype
    if (field := _VLLM_TEMPORAL_FIELDS.get(family)) and (name := getattr(text_config, field, None)):
        check_choice(field, name, ("auto", *_FLOATS))
        temporal = _FLOATS.get(name, model_dtype)
    return Mamba2StateDType(conv=model_dtype, temporal=temporal)


def kv_dtype(config: Any, engine: str, flag: str, model_dtype: torch.dtype) -> torch.dtype:
    """The dtype of keys and values under `--kv-cache-dtype FLAG`."""
    check_choice(f"{engine}'s kv_cache_dtype", flag, ("auto", *_KV_DTYPES[engine]))
    if flag != "auto":
        return _KV_DTYPES[engine][flag]
    return _E4M3 if _declares_fp8_cache(config) else model_dtype


def _declares_fp8_cache(config: Any) -> bool:
    """ModelOpt and compressed-tensors checkpoints may come with scales for a quantised cache."""
    sections = (getattr(c, "quantization_config", None) for c in (config, text_config_of(config)))
    section: dict[str, Any] = next(filter(None, sections), {})
    section = section | (section.get("quantization") or {})
    match section.get("kv_cache_scheme") or section.get("kv_cache_quant_algo"):
        case None:
            return False
        case {"num_bits": 8, "type": "float"} | "FP8" | "fp8":
            return True
        case other:
            raise ValueError(
                f"quantization_config declares a cache of {other}, which twinhull cannot size"
            )
