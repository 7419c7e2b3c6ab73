"""The model type of sgl-project's fp8 conversions of DeepSeek V4, which vLLM cannot read."""

from typing import Any

from transformers import AutoConfig, DeepseekV4Config


class ConvertedV4Config(DeepseekV4Config):
    """Reads as the ordinary model type, with fp8 experts unless the file says otherwise."""

    model_type = "deepseek_ref"

    def __post_init__(self, **fields: Any) -> None:
        ordinary = {"model_type": DeepseekV4Config.model_type}
        super().__post_init__(**{"expert_dtype": "fp8"} | fields | ordinary)


def register() -> None:
    AutoConfig.register(ConvertedV4Config.model_type, ConvertedV4Config, exist_ok=True)
