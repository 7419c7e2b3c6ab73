"""The config class of sgl-project's fp8 conversions of DeepSeek V4."""

from sglang.srt.hf_transformers.common import _DeepseekV4ConfigAlias


class ConvertedConfig(_DeepseekV4ConfigAlias):
    model_type = "deepseek_ref"
    # The conversions leave these out, and SGLang's class has V3's defaults.
    expert_dtype: str = "fp8"
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0
