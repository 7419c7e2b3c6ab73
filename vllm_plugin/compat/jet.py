"""Entries that Jet-Nemotron needs in tables for which vLLM has no public way in."""

from collections.abc import Callable
from typing import Any

from vllm_plugin.compat.patch import Patch


def register_config(config_class: Any) -> None:
    """vLLM's own table wins over the checkpoint's remote code, even with --trust-remote-code."""
    from transformers import AutoConfig
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    _CONFIG_REGISTRY[config_class.model_type] = config_class


def register_config_check(architecture: str, check: Callable[[Any], None]) -> None:
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

    class Check(VerifyAndUpdateConfig):
        verify_and_update_config = staticmethod(check)

    MODELS_CONFIG_MAP[architecture] = Check


PATCHES: list[Patch] = []
